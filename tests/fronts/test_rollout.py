"""A rollout equals a loop of steps, whatever the pace of each env."""

import gc
import os
import pickle
import time
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import pytest
from envs import SPACES, UNSIZED_SPACES, Counter, Sampler, action_for, counters, events
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from rolling import MODES, Uneven, check_rollout, still
from support import QUICKEST, assert_same, interrupter, vector

import shmvec
from shmvec.engine import watchdog

RAISE, EXIT, SLOW, BLOCK = (action_for(f, 0, 1)[0] for f in ("raise", "exit", "slow", "block"))


@MODES
@pytest.mark.parametrize("name", [*SPACES, *UNSIZED_SPACES])
def test_it_equals_steps_for_every_space(name, mode):
    env_fns = [partial(Uneven, (SPACES | UNSIZED_SPACES)[name])] * 3
    options = {"autoreset_mode": mode, "num_workers": 2}
    with vector(env_fns, **options) as envs, vector(env_fns, **options) as oracle:
        envs.reset(seed=1)
        check_rollout(envs, oracle, oracle.reset(seed=1)[0], 12)


@MODES
@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 0},
        {"num_workers": 1, "caller_steps": True},
        {"max_concurrency": 1},
        {"max_restarts": 1, "num_workers": 2, "context": "forkserver"},
    ],
    ids=str,
)
def test_steps_resets_and_rollouts_follow_each_other(options, batch_size, mode):
    env_fns = [partial(Uneven, SPACES["nested"])] * 5
    with (
        vector(env_fns, autoreset_mode=mode, **options) as envs,
        closing(SyncVectorEnv(env_fns, autoreset_mode=mode)) as oracle,
    ):
        envs.reset(seed=2)[0]["camera"][:] = 0  # the user may edit a batch
        last = oracle.reset(seed=2)[0]
        for steps in (7, 1, 7):
            last = check_rollout(envs, oracle, last, steps, batch_size=batch_size)
        actions = envs.action_space.sample()
        assert_same(envs.step(actions)[0], last := oracle.step(actions)[0])
        check_rollout(envs, oracle, last, 3, batch_size=batch_size)
        assert_same(envs.reset()[0], oracle.reset()[0])


@MODES
def test_starts_mark_the_first_observation_of_each_episode(mode):
    starts = np.zeros((9, 3), bool)

    def policy(observations, rows):
        starts[rows.steps + offset, rows.env_ids] = rows.starts
        assert (rows.starts == (observations[:, 1] == 0)).all()
        return still(observations, rows)

    with vector([partial(Counter, length=n) for n in (1, 2, 4)], autoreset_mode=mode) as envs:
        envs.reset()
        for offset in (0, 3, 6):  # noqa: B007
            envs.rollout(policy, 3)
    extra = mode == AutoresetMode.NEXT_STEP
    assert starts.T.tolist() == [[t % (n + extra) == 0 for t in range(9)] for n in (1, 2, 4)]


@pytest.mark.parametrize("size", [1, 3, 5])
def test_batch_size_is_exact_while_that_many_envs_have_steps_left(size):
    left = np.full(5, 20)

    def policy(observations, rows):
        assert len(rows) == min(size, np.count_nonzero(left))
        left[rows.env_ids] -= 1
        return np.zeros((len(rows.env_ids), 5))

    with vector([partial(Uneven, SPACES["vector"])] * 5) as envs:
        envs.reset()
        assert envs.rollout(policy, 20, batch_size=size).actions.dtype == np.float64
    assert not left.any()


def test_the_others_finish_while_one_env_is_slow():
    order = []

    def policy(observations, rows):
        order.extend(rows.env_ids.tolist())
        return np.where((rows.env_ids == 0) & (rows.steps < 4), SLOW, 0)

    with vector(counters()) as envs:
        envs.reset()
        envs.rollout(policy, 10)
    assert order[-5:] == [0] * 5


class Napping(Counter):
    def step(self, action):
        time.sleep(0.03)
        return super().step(0)


@pytest.mark.parametrize(("seconds", "overlaps"), [(0.025, True), (0.12, False)])
@pytest.mark.slow
def test_the_policy_only_overlaps_envs_that_take_longer_than_it(seconds, overlaps):
    sizes = []

    def policy(observations, rows):
        sizes.append(len(observations))
        time.sleep(seconds)
        return still(observations, rows)

    with vector([Napping] * 4, num_workers=2) as envs:
        envs.reset()
        envs.rollout(policy, 60)
    assert (np.mean(np.repeat(sizes, sizes) < 4) > 0.5) == overlaps


def test_actions_keep_their_dtype_and_may_come_in_any_form():
    forms = iter([np.float32([[1], [2]]), [[0.1], np.array([0.2])], np.array([3, 4])])
    with vector([partial(Sampler, spaces.Box(-9, 9, (1,)))] * 2) as envs:
        envs.reset()
        rollout = envs.rollout(lambda *_: next(forms), 3, batch_size=2)
    assert rollout.actions[..., 0].tolist() == [[1, 2], [0.1, 0.2], [3, 4]]


def test_vector_rewards():
    class Objectives(Counter):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, [reward, -reward], *rest

    with vector([Objectives] * 2, reward_shape=2, context=QUICKEST) as envs:
        envs.reset()
        assert_same(envs.rollout(still, 2).rewards, np.float32([[[1, -1]] * 2, [[2, -2]] * 2]))


def shared_bytes():
    folder = f"/proc/{os.getpid()}/fd"
    paths = [os.path.join(folder, name) for name in os.listdir(folder)]
    files = [os.stat(path) for path in paths if os.path.isfile(path)]
    return sum(512 * file.st_blocks for file in files if not file.st_nlink)


@pytest.mark.linux("/proc")
def test_rollouts_are_views_that_never_change_and_their_memory_is_bounded():
    size = 501 * 4 * 2048
    with vector([partial(Counter, length=10**6)] * 4, num_workers=2) as envs:
        envs.reset()
        before, kept = shared_bytes(), [envs.rollout(still, 500) for _ in range(8)]
        assert not kept[0].observations.flags.owndata and shared_bytes() - before >= 8 * size
        last = kept[3].observations[-1]
        del kept
        for steps in [500] * 5 + [499, 100, 501] * 3:
            latest = envs.rollout(still, steps)
            assert shared_bytes() - before < 3.2 * size
    assert (last[:, 1:] == 2000).all()
    assert (np.diff(latest.observations[:, :, 1:], axis=0) == 1).all()


@pytest.mark.posix("fork")
def test_a_forked_child_keeps_its_rollout():
    reader, writer = os.pipe()
    with vector(counters(), num_workers=1) as envs:
        envs.reset()
        rollout = envs.rollout(still, 5)
        if (child := os.fork()) == 0:
            os.read(reader, 1)
            os._exit(int(rollout.observations[5, 0, 1]))
        del rollout
        envs.rollout(still, 5)
        os.write(writer, b"!")
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
    os.close(reader), os.close(writer)


def test_what_cannot_work_is_refused_before_any_step():
    with vector(counters()) as envs:
        with pytest.raises(ResetNeeded, match="reset"):
            envs.rollout(still, 3)
        envs.reset()
        too_many = 2 * psutil.virtual_memory().total // (4 * 2048)
        for steps, size, error, text in [
            (too_many, None, MemoryError, "the rollout needs"),
            (10**18, None, ValueError, "may have"),
            (0, None, ValueError, "steps"),
            (2.0, None, ValueError, "steps"),
            (3, 5, ValueError, "there are 4 envs"),
        ]:
            with pytest.raises(error, match=text):
                envs.rollout(still, steps, batch_size=size)
        with pytest.raises(ValueError, match=r"policy got 4 rows.*length 3, expected 4"):
            envs.rollout(lambda *_: [0] * 3, 3)
        with pytest.raises(TypeError, match=r"policy\(observations, rows\)"):
            envs.rollout(lambda observations: 0, 3)
        envs.step_async([0] * 4)
        with pytest.raises(AlreadyPendingCallError):
            envs.rollout(still, 3)
        assert envs.step_wait()[1].tolist() == [1] * 4
    with vector(counters(), autoreset_mode="Disabled") as envs:
        envs.reset()
        with pytest.raises(ValueError, match="autoreset is disabled"):
            envs.rollout(still, 3)


@pytest.mark.parametrize("reset_ahead", [False, True])
@pytest.mark.parametrize("method", ["reset", "render", "step", "rollout"])
def test_the_policy_cannot_call_the_envs(method, reset_ahead):
    arguments = {"step": [[0] * 4], "rollout": [still, 1]}.get(method, [])
    with vector([Counter] * 4, reset_ahead=reset_ahead) as envs:
        envs.reset()
        with pytest.raises(AlreadyPendingCallError, match="a rollout is under way"):
            envs.rollout(lambda *_: getattr(envs, method)(*arguments), 3)
        assert envs.step([0] * 4)[1].tolist() == [1] * 4


@pytest.mark.parametrize("reset_ahead", [False, True])
def test_a_policy_that_waits_for_a_step_and_catches_the_error(reset_ahead):
    def policy(observations, rows):
        with pytest.raises(NoAsyncCallError):
            envs.step_wait()
        return np.where(rows.env_ids == 0, SLOW, 0)

    with vector([Counter] * 2, reset_ahead=reset_ahead) as envs:
        envs.reset()
        assert envs.rollout(policy, 2, batch_size=1).rewards.T.tolist() == [[1, 2]] * 2


def test_the_rows_can_be_sent_to_a_policy_server():
    def policy(observations, rows):
        assert repr(pickle.loads(pickle.dumps(rows))) == repr(rows)
        return still(observations, rows)

    with vector(counters()) as envs:
        envs.reset()
        assert envs.rollout(policy, 2).rewards.sum() == 12


class Painter(Counter):
    """Returns its own buffer, and draws into that when it renders."""

    frame = None

    def observe(self):
        self.frame = np.empty(256, int) if self.frame is None else self.frame
        self.frame[:] = self.steps
        return self.frame

    def render(self):
        self.frame[:] = 99


@pytest.mark.parametrize("then", ["rollout", "masked reset", "swap"])
@pytest.mark.parametrize("workers", [None, 1])
def test_a_call_that_overwrites_the_envs_buffer_changes_no_observation(then, workers):
    options = {"reset_ahead": then == "swap", "num_workers": workers}
    with vector([partial(Painter, length=2)] * 2, **options) as envs:
        envs.reset(), envs.step([0, 0])
        envs.render(), envs.apply(Painter.render, persist=True)
        if then == "masked reset":
            assert envs.reset(options={"reset_mask": np.array([True, False])})[0][1, 1] == 1
        else:
            assert envs.rollout(still, 3).observations[:, 1, 1].tolist() == [1, 2, 0, 1]


def test_an_observation_that_deepcopy_refuses_is_kept_from_a_call_too():
    class Awkward(Painter):
        observation_space = spaces.Dict(frame=Counter.observation_space)

        def observe(self):
            return {"frame": memoryview(super().observe()), "extra": (each for each in "")}

    with vector([Awkward]) as envs:
        envs.reset(), envs.render()
        assert envs.rollout(still, 1).observations["frame"][:, 0, 1].tolist() == [0, 1]


@pytest.mark.parametrize("size", [30_000, 20_000_000])
def test_one_large_info_costs_only_its_own_memory(size):
    class Reporter(Counter):
        def step(self, action):
            *result, info = super().step(action)
            is_due = self.steps == 5 and shmvec.env_index() == 1
            return *result, {"deep": {"map": np.ones(size, np.uint8)}} if is_due else info

    with vector([Reporter] * 4, num_workers=1) as envs:
        envs.reset()
        infos = envs.rollout(still, 900).infos["deep"]
    assert np.argwhere(infos["_map"]).tolist() == [[4, 1]] and infos["map"].nbytes == 8 * 3600
    assert_same(infos["map"][4, 1], np.ones(size, np.uint8))


def test_after_the_policy_has_raised_the_next_rollout_starts_where_each_env_is(tmp_path):
    def failing(observations, rows):
        if rows.steps.max() == 3:
            raise ZeroDivisionError
        return np.where(rows.env_ids == 0, SLOW, 0)

    with vector(counters(4, tmp_path)) as envs:
        envs.reset()
        with pytest.raises(ZeroDivisionError):
            envs.rollout(failing, 10)
        first = envs.rollout(still, 2).observations[0, :, 1]
    assert first.tolist() == [events(tmp_path, env).count("step") - 2 for env in range(4)]


def faulty_at(step, action):
    return lambda _, rows: np.where((rows.env_ids == 2) & (rows.steps == step), action, 0)


@pytest.mark.parametrize(
    ("action", "error"),
    [(RAISE, KeyError), (EXIT, shmvec.WorkerDiedError), (BLOCK, shmvec.EnvTimeoutError)],
)
def test_a_failure_is_raised_or_restarted_as_in_step(action, error):
    with vector(counters(), step_timeout=0.4, max_restarts=1, autoreset_mode="SameStep") as envs:
        envs.reset()
        rollout = envs.rollout(faulty_at(2, action), 5)
        assert np.argwhere(rollout.restarted).tolist() == [[2, 2]]
        assert rollout.rewards[:, 2].tolist() == [1, 2, 0, 1, 2]
        for flags in (rollout.truncations, rollout.infos["final_info"]["restarted"]):
            assert_same(flags, rollout.restarted)
        assert rollout.infos["final_obs"][2, 2][1] == 2
        with pytest.raises(error) as caught:
            envs.rollout(faulty_at(1, action), 5)
        assert caught.value.env_id == 2


def test_a_stall_is_reported(monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(watchdog, "_IDLE_INTERVAL", 0.05)
    with vector(counters()) as envs:
        envs.reset()
        envs.rollout(lambda _, rows: np.where(rows.env_ids == 2, SLOW, 0), 3)
    assert "env 2" in caplog.text and "step() has taken" in caplog.text


@pytest.mark.parametrize("total_steps", [None, 7])
def test_ctrl_c_at_any_moment(total_steps):
    with vector(counters(), num_workers=2) as envs, interrupter() as interrupt:
        for attempt in range(60):
            envs.reset(seed=attempt)
            assert envs.rollout(still, 3).rewards.T.tolist() == [[1, 2, 3]] * 4
            with pytest.raises(KeyboardInterrupt):
                interrupt(attempt * 3e-5)
                while True:
                    envs.rollout(still, 5, total_steps=total_steps)
                    if total_steps:
                        envs.get_attr("steps")  # this call waits for the carried steps
    gc.collect()
