"""Each command ends in one outcome, for its own env, and a failure invents and loses nothing."""

import time
import traceback
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from envs import FAULTS, Counter, Scripted, action_for, counters, events
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode
from support import eventually, gone, sigkill, vector

import shmvec
from shmvec.compat.building import Builder
from shmvec.engine import Engine, Options, OutcomeKind, Reset, Setup, Step

RAISE, EXIT, SLOW = (action_for(fault, 0, 1)[0] for fault in ("raise", "exit", "slow"))


def kill(front, env):
    sigkill(pid := front.worker_pids[env])
    eventually(lambda: gone(pid))


class Winner(Counter):
    """Wins at its second step. The `times` resets after its first win fail with `fault`."""

    def __init__(self, index, folder, fault=None, times=1, size=0, reward=100.0):
        super().__init__(index, folder, length=2)
        self.fault, self.failures, self.size, self.reward = fault, times, size, reward

    def reset(self, **arguments):
        if self.fault and "won" in self.events() and self.events().count("fail") < self.failures:
            self.note("fail")
            FAULTS[self.fault]()
        return super().reset(**arguments)

    def step(self, action):
        observation, _, won, *_ = super().step(action)
        self.note("won" if won else "played")
        return observation, self.reward * won, won, False, {"film": np.arange(self.size)}


@pytest.mark.parametrize("size", [3, 20_000], ids=["mailbox", "spilled"])
@pytest.mark.parametrize(
    ("fault", "times", "num_workers"),
    [("raise", 1, 0), ("raise", 2, None), ("exit", 2, None), ("exit", 1, 1), ("block", 1, 1)],
)
def test_a_last_step_stays_as_it_was_when_its_reset_fails(
    fault, times, num_workers, size, tmp_path
):
    env_fns = [partial(Winner, 0, tmp_path, size=size)]
    env_fns += [partial(Winner, 1, tmp_path, fault, times, size)]
    options = {"num_workers": num_workers, "reset_timeout": 0.5 if fault == "block" else None}
    with vector(env_fns, autoreset_mode="SameStep", max_restarts=2, **options) as envs:
        envs.reset(seed=0)
        for episode in range(2):
            assert not np.any(envs.step([0, 0])[1:4])
            observations, rewards, terminated, truncated, infos = envs.step([0, 0])
            assert rewards.tolist() == [100, 100] and terminated.all() and not truncated.any()
            assert [each[1] for each in infos["final_obs"]] == [2, 2]
            assert (infos["final_info"]["film"] == np.arange(size)).all()
            assert not observations[:, 1].any() and "restarted" not in infos["final_info"]
            assert infos.get("restarted", [0, 0])[1] == (episode == 0)
        assert envs.stats()["steps"].tolist() == [4, 4]
    assert events(tmp_path, 1).count("step") == 4


@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_so_does_one_with_a_vector_reward(fault, tmp_path):
    env_fn = partial(Winner, 0, tmp_path, fault, reward=np.array([1, 2]))
    with vector([env_fn], autoreset_mode="SameStep", max_restarts=1, reward_shape=2) as envs:
        envs.reset()
        assert [envs.step([0])[1].tolist() for _ in range(2)] == [[[0, 0]], [[1, 2]]]


def test_without_restarts_an_env_whose_autoreset_has_raised_is_not_stepped_on(tmp_path):
    with vector([partial(Winner, 0, tmp_path, "raise")], autoreset_mode="SameStep") as envs:
        envs.reset()
        envs.step([0])
        with pytest.raises(KeyError):
            envs.step([0])
        with pytest.raises(ResetNeeded, match="env 0 has ended"):
            envs.step([0])
        envs.reset()
        assert envs.step([0])[0][0, 1] == 1


@pytest.mark.parametrize("fault", ["raise", "exit", "kill"])
def test_a_next_step_autoreset_that_fails_is_still_a_reset(fault, tmp_path):
    env_fn = partial(Winner, 0, tmp_path, None if fault == "kill" else fault)
    with vector([env_fn], max_restarts=1) as envs:
        envs.reset(seed=0)
        rows = [envs.step([0]) for _ in range(2)]
        if fault == "kill":
            kill(envs, 0)
        rows += [envs.step([0]) for _ in range(3)]
    assert [row[0][0, 1] for row in rows] == [1, 2, 0, 1, 2]
    assert [row[1][0] for row in rows] == [0, 100, 0, 0, 100]
    assert not any(row[3][0] for row in rows)
    assert ["restarted" in row[4] for row in rows] == [False, False, True, False, False]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_neighbours_crash_spares_a_last_step(mode, tmp_path):
    env_fns = [partial(Winner, env, tmp_path) for env in range(2)]
    with vector(env_fns, autoreset_mode=mode, max_restarts=1, num_workers=1) as envs:
        envs.reset()
        envs.step([0, 0])
        _, rewards, terminated, truncated, _ = envs.step([0, EXIT])
        assert (rewards[0], terminated[0], truncated.tolist()) == (100, True, [False, True])
        if mode == AutoresetMode.DISABLED:
            envs.reset()
        assert not envs.step([0, 0])[3].any()


def test_a_step_past_its_timeout_is_lost_even_if_it_was_the_last(monkeypatch, tmp_path):
    monkeypatch.setattr("shmvec.processes.kept.KeptProcesses.stack", lambda *_: time.sleep(1) or "")
    env_fn = partial(Winner, 0, tmp_path)
    with vector([env_fn], autoreset_mode="SameStep", max_restarts=1, step_timeout=0.2) as envs:
        envs.reset()
        envs.step([0])
        _, rewards, _, truncated, infos = envs.step([SLOW])
        assert (rewards[0], truncated[0]) == (0, True) and infos["final_info"]["restarted"][0]


def test_an_envs_own_info_is_not_taken_for_a_restart():
    class Mimic(Scripted):
        def step(self, action):
            return 0, 1.0, False, True, {"restarted": True, "restart_cause": "a level's own"}

    result = shmvec.evaluate(Mimic, lambda rows: [0] * len(rows), range(3), check_seeds=False)
    assert result.returns.tolist() == [1, 1, 1]


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_what_a_worker_has_answered_outlives_it(max_restarts, tmp_path):
    with shmvec.AsyncPool(counters(2, tmp_path), num_workers=1, max_restarts=max_restarts) as pool:
        pool.async_reset(seed=0)
        pool.recv()
        pool.send([0, 0], [0, 1])
        eventually(lambda: "step" in events(tmp_path, 1))
        time.sleep(0.2)
        kill(pool, 0)
        time.sleep(0.2)
        observations, rewards, _, truncated, infos = pool.recv()
        assert rewards.tolist() == [1, 1] and not truncated.any() and "restarted" not in infos
        pool.send([0, 0], [0, 1])
        if max_restarts:
            again, _, _, truncated, infos = pool.recv()
            assert (again == observations).all() and truncated.all() and infos["restarted"].all()
        for env in range(2 * (not max_restarts)):
            with pytest.raises(shmvec.WorkerDiedError) as caught:
                pool.recv(count=1)
            assert caught.value.env_id == env


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


class Garbled(Counter):
    def step(self, action):
        return *super().step(0)[:4], {"note": Unreadable()} if action else {}


@pytest.mark.parametrize(
    ("env_fn", "action", "error"),
    [
        (Counter, RAISE, KeyError),
        (Counter, EXIT, shmvec.WorkerDiedError),
        (Counter, action_for("block", 0, 1)[0], shmvec.EnvTimeoutError),
        (Counter, action_for("stubborn", 0, 1)[0], shmvec.EnvError),
        (Garbled, 1, shmvec.TransportError),
    ],
)
def test_an_error_has_its_env_id_and_stays_out_of_other_envs_calls(env_fn, action, error):
    timeout = 0.4 if error is shmvec.EnvTimeoutError else None
    with shmvec.AsyncPool([env_fn] * 3, 2, step_timeout=timeout) as pool:
        pool.async_reset()
        pool.recv(count=3)
        pool.send([0, action], [0, 2])
        assert pool.apply(lambda env: time.sleep(0.7) or 5, indices=1) == (5,)
        with pytest.raises(error) as caught:
            pool.recv()
        assert caught.value.env_id == 2
        assert pool.recv(count=pool.pending)[4]["env_id"].tolist() == [0]


def test_a_vector_envs_error_has_the_id_of_the_env_that_was_running():
    with vector(counters(), num_workers=1) as envs:
        envs.reset()
        with pytest.raises(shmvec.WorkerDiedError) as caught:
            envs.step(action_for("exit", 2))
        assert caught.value.env_id == 2


class Unlucky(Counter):
    def __init__(self, method, fault):
        super().__init__(length=3)
        self.method, self.fault = method, fault

    def reset(self, *, seed=None, options=None):
        self.faults = {self.method: self.fault} if seed == 47 else {}
        return super().reset(seed=seed)


@pytest.mark.parametrize("seeds", [range(40, 50), [47, 1, 2]], ids=["later", "first"])
@pytest.mark.parametrize(("method", "fault"), [("step", "raise"), ("reset", "exit")])
def test_evaluate_names_the_seed(method, fault, seeds):
    with pytest.raises((KeyError, shmvec.WorkerDiedError)) as caught:
        env_fn = partial(Unlucky, method, fault)
        shmvec.evaluate(env_fn, lambda rows: [0] * len(rows), seeds, num_envs=3)
    assert caught.value.env_id in range(3), traceback.format_exception(caught.value)
    assert "in the episode with seed 47" in caught.value.__notes__ and caught.value.seed == 47


class Late(Counter):
    def step(self, action):
        time.sleep(0.1 * bool(action))
        return (None, 7, True, False, {"abnormal": True}) if action == -1 else super().step(action)


@pytest.mark.parametrize("action", [-1, RAISE, EXIT], ids=["abnormal", "raise", "exit"])
def test_a_manager_resets_one_env_in_mid_step_while_another_fails(action):
    with shmvec.EnvManager([Late] * 3, wait_num=1) as manager:
        manager.launch()
        assert list(manager.step({0: SLOW, 1: action, 2: 0})) == [2]
        manager.reset({0: {"seed": 8}})
        assert manager.get_attr(2, "steps") == 1 and not manager.done
        assert list(manager.env_states.values()) == ["run", "error", "run"]
        if action == -1:
            assert manager.step({}) == {1: (None, 7, True, False, True, {"abnormal": True})}
        else:
            with pytest.raises(KeyError if action == RAISE else shmvec.WorkerDiedError) as caught:
                manager.step({})
            assert caught.value.env_id == 1
        assert manager.ready_obs[0][:2].tolist() == [8, 0] and list(manager.ready_obs) == [0, 2]


def test_a_managers_idle_death_is_the_outcome_of_that_envs_next_step():
    with shmvec.EnvManager(counters(3)) as manager:
        manager.launch()
        for env in (0, 1):
            kill(manager, env)
        assert manager.step({2: SLOW})[2].reward == 1
        manager.reset({1: None})
        with pytest.raises(shmvec.WorkerDiedError, match="SIGKILL") as caught:
            manager.step({0: 0, 1: 0})
        assert caught.value.env_id == 0 and manager.env_states[0] == "error"
        assert manager.step({})[1].reward == 1
        manager.reset({0: None})
        assert manager.step({0: 0})[0].reward == 1


def test_a_managers_retry_waits_and_holds_up_nobody():
    env_fns = counters(2, faulty=None)
    with shmvec.EnvManager(env_fns, max_retry=2, retry_waiting_time=1, num_workers=1) as manager:
        manager.launch()
        start = time.monotonic()
        assert manager.step({0: RAISE})[0].truncated and manager.step({1: 0})[1].reward == 1
        assert manager.env_states[0] == "reset"
        eventually(lambda: 0 in manager.ready_obs)
        assert time.monotonic() - start >= 1


@pytest.fixture
def engine():
    setup = Setup(Counter.observation_space, spaces.Discrete(99), AutoresetMode.NEXT_STEP)
    with closing(Engine(counters(3), Options(), Builder(), lambda _: setup)) as engine:
        engine.send({env: Reset(env, {}) for env in range(3)})
        engine.wait()
        engine.take()
        yield engine


def test_a_step_for_all_is_refused_while_one_env_is_busy(engine):
    engine.step([0], [1])
    with pytest.raises(ValueError, match="env 1 is busy"):
        engine.step([0, 0, 0])
    assert engine.find("pending") == [1]


def test_waiting_for_any_for_named_envs_and_for_whatever_is_ready(engine):
    engine.send({0: Step(SLOW), 1: Step(RAISE), 2: Step(0)})
    assert engine.wait([2]) and engine.wait([1]) and engine.wait(0)
    assert not engine.wait([0], 0.01) and engine.find("ready") == [1, 2]
    engine.take_each(outcomes := [], [1, 2])
    assert [each.kind for each in outcomes] == [OutcomeKind.ERROR, OutcomeKind.RESULT]
    assert engine.wait(1) and engine.find("ready") == [0]
