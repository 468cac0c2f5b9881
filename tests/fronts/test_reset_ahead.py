"""Two envs behind each row, which take turns: beside two plain envs that do the same."""

import os
import socket
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from envs import SPACES, Counter, Sampler, action_for, counters, events
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from rolling import MODES, TakingTurns, Uneven, check_rollout, still
from support import QUICKEST, assert_same, eventually, gone, interrupter, sigkill, vector

import shmvec
from shmvec.engine.options import derived_seed


def ahead(env_fns, **options):
    return vector(env_fns, reset_ahead=env_fns, **options)


@MODES
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "context": "forkserver"}], ids=str)
def test_steps_and_rollouts_equal_two_plain_envs_taking_turns(options, mode):
    env_fn = partial(Uneven, SPACES["nested"])
    with (
        ahead([env_fn] * 3, autoreset_mode=mode, **options) as envs,
        closing(SyncVectorEnv([partial(TakingTurns, env_fn)] * 3, autoreset_mode=mode)) as oracle,
    ):
        for arguments in ({"seed": 4}, {"options": {"level": 2}}, {"seed": 4}):
            assert_same(envs.reset(**arguments), oracle.reset(**arguments))
            for _ in range(15):
                actions = envs.action_space.sample()
                assert_same(envs.step(actions), last := oracle.step(actions))
            check_rollout(envs, oracle, last[0], 15)
            mask = {"reset_mask": np.array([True, False, False]), "level": 1}
            assert_same(envs.reset(options=dict(mask)), oracle.reset(options=dict(mask)))


@MODES
def test_a_reset_that_never_ends_holds_nobody_up_until_its_episode_is_due(mode):
    class Stuck(Counter):
        def reset(self, *, seed=None, options=None):
            time.sleep(1000 * (seed is None))
            return super().reset(seed=seed)

    env_fn = partial(Stuck, length=3)
    with ahead([env_fn] * 2, autoreset_mode=mode, context=QUICKEST, close_timeout=0.1) as envs:
        envs.reset(seed=0)
        rewards = [envs.step([0, 0])[1][0] for _ in range(5)]
    assert rewards == ([1, 2, 3, 0, 1] if mode == AutoresetMode.NEXT_STEP else [1, 2, 3, 1, 2])


def test_calls_reach_the_env_that_plays_and_settings_reach_both(tmp_path):
    with ahead(counters(2, tmp_path, length=2)) as envs:
        envs.reset(seed=0)
        first = envs.worker_pids
        envs.set_attr("gain", [10, 20])
        envs.apply(setattr, "both", 1, persist=True, indices=1)
        envs.apply(setattr, "one", 1)
        assert [envs.step([0, 0])[1].tolist() for _ in range(2)] == [[10, 20], [20, 40]]
        assert envs.get_attr("steps") == (2, 2) and envs.apply(lambda _: os.getpid()) == first
        assert [envs.step([0, 0])[1].tolist() for _ in range(2)] == [[0, 0], [10, 20]]
        assert envs.apply(lambda env: sorted({"both", "one"} & {*dir(env)})) == ([], ["both"])
        assert envs.apply(lambda _: os.getpid()) == envs.worker_pids
        assert {*first, *envs.worker_pids} == {each.pid for each in envs.processes}
        assert len(envs.processes) == 4
        envs.set_attr("gain", 1)
        assert envs.stats()["steps"].tolist() == envs.stats()["resets"].tolist() == [3, 3]
        with pytest.raises(AttributeError) as caught:
            envs.apply(lambda env: env.typo, indices=1)
        assert caught.value.env_id == 1
    assert (tmp_path / "env0").read_text().split().count("close") == 2


class Unlucky(Counter):
    """The second env's first reset fails, once in all."""

    def __init__(self, folder, fault):
        super().__init__(length=2)
        self.marker, self.fault = folder / "failed", fault

    def reset(self, *, seed=None, options=None):
        if seed == derived_seed(0, 0) and not self.marker.exists():
            self.marker.touch()
            Counter(faults={"build": self.fault})
        return super().reset(seed=seed)


@pytest.mark.parametrize("fault", ["raise", "exit", "block"])
def test_a_spare_that_fails_is_restarted_and_says_so_with_its_episode(fault, tmp_path):
    with ahead([partial(Unlucky, tmp_path, fault)], max_restarts=1, reset_timeout=0.5) as envs:
        envs.reset(seed=0)
        rows = [envs.step([0]) for _ in range(4)]
        assert envs.stats()["restarts"].tolist() == [1]
    assert [(row[1][0], "restarted" in row[4]) for row in rows] == [(1, 0), (2, 0), (0, 1), (1, 0)]
    assert rows[2][0][0, 0] == derived_seed(0, 0)


def test_without_restarts_a_spares_error_comes_when_its_episode_is_due(tmp_path):
    with ahead([partial(Unlucky, tmp_path, "raise")]) as envs:
        envs.reset(seed=0)
        eventually((tmp_path / "failed").exists)
        assert [envs.step([0])[1][0] for _ in range(2)] == [1, 2]
        with pytest.raises(KeyError) as caught:
            envs.step([0])
        assert caught.value.env_id == 0
        envs.reset()
        assert [envs.step([0])[1][0] for _ in range(4)] == [1, 2, 0, 1]


def test_a_lost_step_ends_the_episode_and_the_spare_takes_over():
    with ahead(counters(2), max_restarts=1, autoreset_mode="SameStep") as envs:
        envs.reset(seed=0)
        envs.step([0, 0])
        observations, rewards, _, truncated, infos = envs.step(action_for("exit", 1, 2))
        assert observations[1, :2].tolist() == [derived_seed(1, 0), 0] and rewards[1] == 0
        assert truncated.tolist() == infos["final_info"]["restarted"].tolist() == [False, True]
        assert infos["restarted"][1] and infos["final_obs"][1][1] == 1
        faulty = envs.rollout(lambda _, rows: (rows.steps == 1) * (1 - rows.env_ids), 3)
        assert np.argwhere(faulty.restarted).tolist() == [[1, 0]]


def test_a_spare_that_dies_while_it_waits_adds_no_empty_episode():
    with ahead([partial(Counter, length=2)], max_restarts=1) as envs:
        envs.reset(seed=0)
        envs.set_attr("gain", 1)
        sigkill(pid := envs.processes[1].pid)
        eventually(lambda: gone(pid))
        time.sleep(0.1)
        assert envs.rollout(still, 5).rewards[:, 0].tolist() == [1, 2, 0, 1, 2]


def test_vector_rewards():
    class Objectives(Counter):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, [reward, -reward], *rest

    env_fn = partial(Objectives, length=2)
    with ahead([env_fn], reward_shape=2, autoreset_mode="SameStep", context=QUICKEST) as envs:
        envs.reset()
        assert [envs.step([0])[1][0, 1] for _ in range(3)] == [-1, -2, -1]


@MODES
@pytest.mark.filterwarnings("ignore:close")
def test_a_seeded_reset_works_after_ctrl_c_at_any_moment(mode):
    env_fns = [partial(Counter, length=n) for n in (1, 2)]
    with ahead(env_fns, autoreset_mode=mode) as envs, interrupter() as interrupt:
        expected = None
        for attempt in range(60):
            envs.reset(seed=0)
            seen = envs.rollout(still, 5).observations[..., :2].tolist()
            assert seen == (expected := expected or seen)
            with pytest.raises(KeyboardInterrupt):
                interrupt(attempt * 5e-5)
                while True:
                    envs.step([0, 0]), envs.rollout(still, 2), envs.reset()


@pytest.mark.parametrize(
    "options", [{"num_workers": 0}, {"caller_steps": True}, {"autoreset_mode": "Disabled"}], ids=str
)
def test_settings_that_leave_nothing_to_do_ahead_are_refused(options):
    with pytest.raises(ValueError, match="reset_ahead"):
        ahead([partial(Sampler, SPACES["discrete"])], **options)


def test_make_vec_gives_each_of_the_envs_a_process():
    with shmvec.make_vec("CartPole-v1", 3, vector_kwargs={"reset_ahead": True}) as envs:
        assert len(envs.processes) == 6
    with shmvec.make_vec("CartPole-v1", 1, vector_kwargs={"reset_ahead": True}) as envs:
        assert len(envs.processes) == 2


# Factories.


def maker(index, folder):
    return lambda: Counter(index, folder)


class Factory:
    def __init__(self, index, folder):
        self.index, self.folder = index, folder

    def __call__(self):
        return Counter(self.index, self.folder)


FACTORIES = {
    "partial": lambda index, folder: partial(Counter, index, folder),
    "closure": maker,
    "default": lambda index, folder: lambda index=index: Counter(index, folder),
    "nested": lambda index, folder: partial(lambda at: Counter(at["i"][0], folder), {"i": [index]}),
    "object": Factory,
    "method": lambda index, folder: Factory(index, folder).__call__,
}


@pytest.mark.parametrize("form", FACTORIES)
@pytest.mark.parametrize("indices", [[0, 1], [0, 0, 1], [0]], ids=str)
def test_true_is_refused_before_a_factory_that_may_differ_has_run(form, indices, tmp_path):
    with pytest.raises(ValueError, match=r"reset_ahead=True calls.*reset_ahead=\[make"):
        vector([FACTORIES[form](index, tmp_path) for index in indices], reset_ahead=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("form", ["partial", "closure", "default", "nested"])
def test_true_takes_factories_that_are_alike(form, tmp_path):
    with vector([FACTORIES[form](0, tmp_path) for _ in "ab"], reset_ahead=True):
        assert events(tmp_path, 0).count("build") == 4


def test_a_list_has_the_factory_of_each_second_env():
    first, second = ([partial(Counter, length=n) for n in ns] for ns in [(1, 2), (3, 4)])
    with vector(first, reset_ahead=iter(second), autoreset_mode="SameStep") as envs:
        envs.reset()
        assert envs.rollout(still, 7).rewards.T.tolist() == [
            [1, 1, 2, 3, 1, 1, 2],
            [1, 2, 1, 2, 3, 4, 1],
        ]


@pytest.mark.parametrize(
    "second", [[Counter], [Counter, None], "yes", Counter, [partial(Sampler, SPACES["vector"])] * 2]
)
def test_a_list_that_does_not_fit_is_refused(second):
    with pytest.raises(ValueError, match="reset_ahead"):
        vector([Counter] * 2, reset_ahead=second)


def test_a_port_that_two_envs_claim_names_the_option():
    def make():
        env = Counter()
        env.server = socket.create_server(("127.0.0.1", port))
        return env

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with pytest.raises(OSError) as caught:
        ahead([make])
    assert "With reset_ahead, each row has two envs" in "".join(caught.value.__notes__)


def test_a_seed_that_is_too_large_for_the_env_names_the_option():
    class Levels(Counter):
        def reset(self, *, seed=None, options=None):
            assert seed is None or seed < 100
            return super().reset(seed=seed)

    with ahead([partial(Levels, length=1)]) as envs:
        envs.reset(seed=3), envs.step([0])
        with pytest.raises(AssertionError) as caught:
            envs.step([0])
    assert f"reset_ahead, which has derived the seed {derived_seed(3, 0)}" in "".join(
        caught.value.__notes__
    )


# The second env is an env like any other.


class Curriculum(Counter):
    level = 0

    def set_level(self, level):
        self.level = level

    def count(self):
        self.counted = getattr(self, "counted", 0) + 1
        return self.counted

    def reset(self, *, seed=None, options=None):
        self.gain = self.level
        return super().reset(seed=seed)


@pytest.mark.parametrize("in_two_calls", [False, True])
def test_a_call_that_returns_none_is_a_setter_and_reaches_both(in_two_calls):
    with ahead([partial(Curriculum, length=1)] * 2, autoreset_mode="SameStep") as envs:
        envs.reset(seed=0)
        if in_two_calls:
            envs.call_async("set_level", 5)
        assert (envs.call_wait() if in_two_calls else envs.call("set_level", 5)) == (None, None)
        assert envs.call("count") == (1, 1)
        assert envs.rollout(still, 5).rewards[:, 0].tolist() == [0, 0, 5, 5, 5]
        assert envs.call("count") == (1, 1)


class Slow(Counter):
    """The second env's reset takes `seconds`."""

    def __init__(self, folder, seconds):
        super().__init__(shmvec.env_index(), folder, length=3)
        self.seconds = seconds * shmvec.env_index()

    def reset(self, *, seed=None, options=None):
        self.note("begun")
        time.sleep(self.seconds)
        return super().reset(seed=seed)


def test_a_spares_reset_has_its_timeout(tmp_path):
    with ahead([partial(Slow, tmp_path, 1000)], reset_timeout=0.3) as envs:
        envs.reset(seed=0)
        assert envs.get_attr("render_mode") == (None,)
        with pytest.raises(shmvec.EnvTimeoutError) as caught:
            for _ in range(4):
                envs.step([0])
    assert caught.value.env_id == 0


def test_a_spare_that_is_resetting_is_closed(tmp_path):
    with ahead([partial(Slow, tmp_path, 1)]) as envs:
        envs.reset(seed=0)
        eventually(lambda: "begun" in events(tmp_path, 1))
    assert events(tmp_path, 1) == ["build", "begun", "reset", "close", "atexit"]


def test_gymnasiums_own_setter_reaches_both():
    with ahead([partial(Curriculum, length=1)] * 2, autoreset_mode="SameStep") as envs:
        envs.reset(seed=0)
        envs.call("set_wrapper_attr", "level", 5)
        assert envs.rollout(still, 5).rewards[:, 0].tolist() == [0, 0, 5, 5, 5]


def test_a_getter_that_is_empty_in_the_playing_env_gives_what_the_spare_holds():
    class Scores(Counter):
        def step(self, action):
            self.score = 7
            return super().step(action)

        def pop(self):
            return vars(self).pop("score", None)

    with ahead([partial(Scores, length=1)], autoreset_mode="SameStep") as envs:
        envs.reset(), envs.step([0])
        assert [envs.call("pop"), envs.call("pop")] == [(7,), (None,)]


def test_the_reset_that_the_user_asks_for_has_no_step_timeout(tmp_path):
    with ahead([partial(Slow, tmp_path, 0.7)], step_timeout=0.3) as envs:
        envs.reset(seed=0)
        assert [envs.step([0])[1][0] for _ in range(5)] == [1, 2, 3, 0, 1]


def test_make_vec_refuses_a_single_row_whose_constructor_has_a_seed():
    with pytest.raises(ValueError, match="reset_ahead=True"):
        shmvec.make_vec("CartPole-v1", 1, vector_kwargs={"reset_ahead": True}, level_seed=7)
