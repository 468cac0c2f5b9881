"""What a rollout tells a trainer, and rollouts with a total, beside a plain loop over each env."""

import pickle
import time
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from envs import SPACES, UNSIZED_SPACES, Counter, action_for, counters, events
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from rolling import MODES, Masked, TakingTurns, allowed, plain_loop, row_of, still
from support import QUICKEST, assert_same, vector

import shmvec

RAISE, EXIT, SLOW, BLOCK = (action_for(f, 0, 1)[0] for f in ("raise", "exit", "slow", "block"))


def check_transitions(rollout, loops):
    transitions = tuple(rollout.transitions())
    owners = transitions[-1]["env"]
    assert owners.tolist() == np.nonzero(rollout.valid.T)[0].tolist()
    for row, env in enumerate(owners):
        got, want = row_of(transitions, row), next(loops[env])
        assert repr(as_plain(got)) == repr(as_plain(want))
    assert_same(rollout.starts[:-1][rollout.valid], rollout.extras["start"][rollout.valid])


def as_plain(value):
    if isinstance(value, dict):
        return {key: as_plain(value[key]) for key in sorted(value)}
    if isinstance(value, tuple | list | set):
        return [as_plain(each) for each in (sorted(value) if type(value) is set else value)]
    return np.asarray(value).tolist()


@MODES
@pytest.mark.parametrize("space", [SPACES["vector"], SPACES["nested"], UNSIZED_SPACES["mixed"]])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 0}, {"reset_ahead": True}, {"max_restarts": 1}],
    ids=str,
)
def test_across_rollouts_each_env_gives_a_plain_loops_transitions(options, space, mode):
    env_fn, chance, held = partial(Masked, space), np.random.default_rng(0), []
    plain = partial(TakingTurns, env_fn) if "reset_ahead" in options else env_fn
    loops = [plain_loop(plain(), 5 + env, env) for env in range(4)]
    with vector([env_fn] * 4, autoreset_mode=mode, context=QUICKEST, **options) as envs:
        envs.reset(seed=5)
        for _ in range(40):
            steps = chance.choice([1, 3, 20])
            total = chance.choice([None, 1, 2, 4 * steps, chance.integers(1, 4 * steps)])
            batch_size = chance.choice([None, None, 1, 3])
            rollout = envs.rollout(allowed, steps, total_steps=total, batch_size=batch_size)
            assert rollout.lengths.sum() == (total or 4 * steps) and rollout.lengths.max() <= steps
            check_transitions(rollout, loops)
            held.append((rollout, as_plain(vars(rollout))))
            for env, length in enumerate(rollout.lengths):
                last = row_of(rollout.observations, length, env)
                assert space != SPACES["vector"] or (envs.observations[env] == last).all()
            if chance.random() < 0.3:
                envs.render()
    assert all(repr(as_plain(vars(rollout))) == repr(then) for rollout, then in held)
    assert any(rollout.carried.any() for rollout, _ in held)


@MODES
def test_the_first_batch_has_the_infos_of_the_step_before(mode):
    def policy(observations, rows):
        np.testing.assert_equal(row_of(rows.infos, 0), row_of(infos, 0))
        return allowed(observations, rows)

    with vector([Masked], autoreset_mode=mode) as envs:
        infos = envs.reset(seed=0)[1]
        for _ in range(30):
            infos = envs.step(infos["mask"].argmax(1))[4]
            envs.render()
            infos = row_of_time(envs.rollout(policy, 1).infos)


def row_of_time(infos):
    return {key: row_of_time(x) if type(x) is dict else x[0] for key, x in infos.items()}


@MODES
@pytest.mark.parametrize("reset_ahead", [False, True])
def test_valid_marks_the_real_transitions_of_a_step(mode, reset_ahead):
    options = {"autoreset_mode": mode, "reset_ahead": reset_ahead, "max_restarts": 1}
    with vector([partial(Counter, length=2)] * 2, **options) as envs:
        assert (envs.reset(), envs.valid.tolist())[1] == [False, False]
        for action in (0, 0, 0, 0, 0, 0, RAISE, 0, 0, 0):
            rewards = envs.step([0, action])[1]
            envs.get_attr("steps")
            assert envs.valid.tolist() == (rewards > 0).tolist()
        assert envs.stats()["restarts"].tolist() == [0, 1]


def slow_at_first(observations, rows):
    """Env 0's first step is slow."""
    rows.keep(version=np.ones(len(rows)))
    return np.where((rows.env_ids == 0) & rows.starts, SLOW, 0)


def test_a_slow_step_is_not_waited_for_and_opens_the_next_rollout(tmp_path):
    class Gated(Counter):
        def step(self, action):
            while action and not (tmp_path / "open").exists():
                time.sleep(0.005)
            return *super().step(0)[:4], {"count": self.steps, "name": "x"}

    with vector([Gated] * 3) as envs:
        envs.reset()
        first = envs.rollout(slow_at_first, 50, total_steps=60)
        second = envs.rollout(still, 50, total_steps=60)
        assert first.lengths[0] == second.lengths[0] == 0 and not second.carried[0]
        with pytest.raises(AlreadyPendingCallError, match=r"Call rollout\(\) again.*reset\(\)"):
            envs.step([0] * 3)
        with pytest.raises(NoAsyncCallError):
            envs.step_wait()
        (tmp_path / "open").touch()
        assert envs.get_attr("steps")[0] == 1
        third = envs.rollout(still, 2)
        assert third.carried[0] and third.rewards[:, 0].tolist() == [1, 2]
        assert third.actions[:, 0].tolist() == [SLOW, 0]
        assert third.extras["version"][:, 0].tolist() == [1, 0]
        assert envs.step([0] * 3)[1][0] == 3
    padding = np.arange(50)[:, None] >= first.lengths
    columns = first.observations[1:], first.actions, first.rewards, first.valid, first.starts[1:]
    for column in (*columns, first.extras["version"], first.infos["count"], first.infos["_name"]):
        assert not column[padding].any()
    assert_same(first.infos["count"][~padding], first.rewards[~padding].astype(int))


def test_a_reset_drops_what_was_carried_and_close_does_not_warn(tmp_path, recwarn):
    with vector(counters(2, tmp_path)) as envs:
        envs.reset()
        envs.rollout(slow_at_first, 9, total_steps=5)
        envs.reset()
        assert envs.step([0, 0])[1].tolist() == [1, 1]
        envs.reset()
        assert not envs.rollout(slow_at_first, 9, total_steps=5).carried.any()
    assert events(tmp_path, 0)[-3:] == ["step", "close", "atexit"] and not recwarn


@pytest.mark.parametrize(
    ("action", "error"),
    [(RAISE, KeyError), (EXIT, shmvec.WorkerDiedError), (BLOCK, shmvec.EnvTimeoutError)],
)
@pytest.mark.parametrize("with_call", [False, True])
def test_a_carried_step_that_fails(action, error, with_call):
    class Late(Counter):
        def step(self, action):
            time.sleep(0.3 * bool(action))
            return super().step(action)

    def carry_a_fault():
        envs.reset()
        envs.rollout(lambda _, rows: (rows.env_ids == 0) * action, 5, total_steps=2)
        if with_call:
            envs.get_attr("steps")
        return envs.rollout(still, 3)

    with vector([Late] * 2, step_timeout=0.8, max_restarts=1) as envs:
        rollout = carry_a_fault()
        assert rollout.carried[0] and np.argwhere(rollout.restarted).tolist() == [[0, 0]]
        assert rollout.valid[:, 0].tolist() == [False, False, True]
        with pytest.raises(error):
            carry_a_fault()


@pytest.mark.linux("a count of resident memory")
def test_padding_costs_no_memory():
    class Camera(Counter):
        observation_space = spaces.Dict(
            image=spaces.Box(0, 9, (100_000,), np.uint8), state=spaces.Box(0, 9, (200,))
        )

        def observe(self):
            return {"image": np.ones(100_000, np.uint8), "state": np.ones(200)}

        def step(self, action):
            return *super().step(action)[:4], {"depth": np.ones(10_000)}

    def keeping(observations, rows):
        rows.keep(inputs=observations["image"].astype("u2" if rows.steps[0] > 9 else "u1"))
        return still(observations, rows)

    with vector([Camera] * 4) as envs:
        envs.reset()
        before = psutil.Process().memory_info().rss
        rollout = envs.rollout(keeping, 200_000, total_steps=100)  # 300 GB, with its padding
        assert rollout.observations["image"][:1000].sum() == 104 * 100_000
        assert psutil.Process().memory_info().rss - before < 90e6


def test_what_is_kept_may_change_its_dtype_and_come_late():
    def policy(observations, rows):
        step = rows.steps[0]
        rows.keep(wide=np.full((2, 3), step / 2 if step else 1).T[0], pair=[[step, 1]] * 2)
        if step == 2:
            rows.keep(late=observations[:, 1])
            observations[:] = 0
        return still(observations, rows)

    with vector(counters(2)) as envs:
        envs.reset()
        extras = envs.rollout(policy, 3, batch_size=2).extras
    assert extras["wide"][:, 0].tolist() == [1, 0.5, 1] and extras["pair"].shape == (3, 2, 2)
    assert extras["late"].tolist() == [[0, 0], [0, 0], [2, 2]]


def test_an_earlier_policys_names_and_dtypes_end_with_its_carried_steps():
    def earlier(observations, rows):
        rows.keep(old=np.ones(len(rows)), both=np.full(len(rows), 0.1))
        return np.zeros(len(rows))

    def later(observations, rows):
        rows.keep(both=np.ones(len(rows), np.float32))
        return np.zeros(len(rows), np.int8)

    with vector(counters(), num_workers=0) as envs:
        envs.reset()
        envs.rollout(earlier, 9, total_steps=6)
        first, *_, last = (envs.rollout(later, 9, total_steps=4) for _ in range(3))
    assert first.extras["both"][0, first.carried].tolist() == [0.1, 0.1] and last.carried.any()
    assert {name: each.dtype for name, each in last.extras.items()} == {"both": np.float32}
    assert last.actions.dtype == np.int8


def test_small_totals_favour_no_env_and_a_refused_reset_drops_nothing():
    with vector(counters(8), num_workers=0) as envs:
        envs.reset()
        lengths = [envs.rollout(still, 9, total_steps=2, batch_size=2).lengths for _ in range(8)]
        assert sum(lengths).tolist() == [2] * 8
        envs.rollout(still, 9, total_steps=1)
        with pytest.raises(ValueError, match="seed"):
            envs.reset(seed=-1)
        assert envs.rollout(still, 1).carried.sum() == 7


def test_keep_refuses_what_it_cannot_store():
    def policy(observations, rows):
        seen.append(rows)
        rows.keep(value=np.zeros((2, 1)))
        for wrong in (1.0, np.zeros(3), np.zeros(2)):
            with pytest.raises(ValueError, match="value has the shape"):
                rows.keep(value=wrong)
        with pytest.raises(RuntimeError, match="not on a copy"):
            pickle.loads(pickle.dumps(rows)).keep(value=np.zeros((2, 1)))
        return still(observations, rows)

    with vector(counters(2)) as envs:
        seen = [envs.reset(options={"level": 3})]
        envs.rollout(policy, 1, batch_size=2)
    with pytest.raises(RuntimeError, match="only while the policy runs"):
        seen[1].keep(value=np.zeros((2, 1)))
    assert pickle.loads(pickle.dumps(seen[1])).infos["options"]["level"].tolist() == [3, 3]


def test_under_next_step_autoreset_an_envs_own_final_obs_is_only_an_info():
    class Telling(gymnasium.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], {"final_obs": None}

    with vector([lambda: Telling(Counter(length=2))]) as envs:
        envs.reset()
        assert envs.rollout(still, 4).transitions().next_observations[:, 1].tolist() == [1, 2, 1]
