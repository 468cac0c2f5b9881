import time
from functools import partial

import numpy as np
import pytest
from envs import FAULTS, SPACES, Counter, Sampler, Stubborn, counters, events
from gymnasium.error import ClosedEnvironmentError
from support import QUICKEST, assert_same, eventually, gone, sigkill

import shmvec
from shmvec import EnvManager, EnvState

ACTION = {fault: 1 + i for i, fault in enumerate(FAULTS)}
ERRORS = {"raise": KeyError, "exit": shmvec.WorkerDiedError, "block": shmvec.EnvTimeoutError}
TIMEOUTS = {"step_timeout": 0.3, "reset_timeout": 0.3, "retry_waiting_time": 0.01}


def launched(env_fns, **options):
    manager = EnvManager(env_fns, **options)
    manager.seed(0)
    manager.launch()
    return manager


@pytest.mark.parametrize(
    "options", [{}, {"wait_num": 2, "step_wait_timeout": 0.001}, {"num_workers": 2}]
)
def test_exactly_episode_num_episodes_that_match_a_plain_loop(options, context):
    space = SPACES["nested"]
    history = {env: [] for env in range(4)}
    with launched(
        [partial(Sampler, space)] * 4, episode_num=3, context=context, **options
    ) as manager:
        sent = {}
        while not manager.done:
            fresh = {env: (obs, space.sample()) for env, obs in manager.ready_obs.items()}
            sent |= fresh
            for env, timestep in manager.step({e: pair[1] for e, pair in fresh.items()}).items():
                history[env].append((*sent[env], timestep))
        assert set(manager.env_states.values()) == {EnvState.DONE} and manager.ready_obs == {}
    for index, steps in history.items():
        env = Sampler(space)
        observation = env.reset(seed=index)[0]
        for seen, action, timestep in steps:
            assert_same(seen, observation)
            observation, reward, terminated, truncated, info = env.step(action)
            done = terminated or truncated
            assert_same(tuple(timestep), (observation, reward, terminated, truncated, done, info))
            observation = env.reset()[0] if done else observation
        assert sum(timestep.done for *_, timestep in steps) == 3 and steps[-1][2].done


def test_states_parameters_and_attributes():
    manager = EnvManager(counters(2, length=1), auto_reset=False)
    assert manager.env_states == {0: "init", 1: "init"}
    with pytest.raises(ClosedEnvironmentError, match="launch"):
        manager.step({})
    with manager:
        manager.launch({1: {"seed": 7}})
        manager.set_attr(1, "gain", 3)
        assert manager.step({np.int64(1): 0})[1].reward == 3
        assert manager.env_states == {0: "run", 1: "done"} and not manager.done
        for actions in ({0: 0, 1: 0}, {0: 0, 2: 0}, {0: [0, 0]}):
            with pytest.raises(ValueError, match=r"env \d"):
                manager.step(actions)
        assert manager.get_attr(0, "steps") == 0
        assert manager.call(1, "observe")[:2].tolist() == [7, 1]
        with pytest.raises(AttributeError):
            manager.get_attr(0, "typo")
        manager.reset({1: {"seed": 9}})
        assert manager.ready_obs[1][:2].tolist() == [9, 0]
        manager.close()
        manager.launch()
        assert list(manager.ready_obs) == [0, 1]


def test_a_slow_reset_runs_in_the_background():
    with launched(counters(2, faulty=0, faults={"reset": "slow"}, length=3)) as manager:
        for _ in range(3):
            last = manager.step({0: 0})[0]
        assert last.done and last.obs[1] == 3
        assert list(manager.ready_obs) == [1] and manager.step({1: 0})[1].reward == 1
        assert manager.env_states[0] is EnvState.RESET
        eventually(lambda: 0 in manager.ready_obs)


def test_wait_num_takes_what_is_ready():
    with launched(counters(), wait_num=3, step_wait_timeout=0.01) as manager:
        assert list(manager.step({0: ACTION["slow"], 1: 0, 2: 0, 3: 0})) == [1, 2, 3]
        assert list(manager.ready_obs) == [1, 2, 3]
        with pytest.raises(ValueError, match="busy"):
            manager.step({0: 0})
        assert manager.step({})[0].reward == 1
    with launched(counters(), wait_num=1, step_wait_timeout=5) as manager:
        assert list(manager.step({0: ACTION["slow"], 1: 0})) == [0, 1]


@pytest.mark.parametrize("retry_type", ["reset", "renew"])
@pytest.mark.parametrize("fault", ERRORS)
def test_a_reset_that_fails_once(fault, retry_type, tmp_path):
    env_fns = counters(4, tmp_path, faults={"reset": fault}, times=1)
    with launched(
        env_fns, max_retry=2, retry_type=retry_type, num_workers=2, **TIMEOUTS
    ) as manager:
        assert [obs[0] for obs in manager.ready_obs.values()] == [0, 1, 2, 3]
    assert events(tmp_path, 2).count("build") == 1 + (retry_type == "renew" or fault != "raise")


@pytest.mark.parametrize("fault", ERRORS)
def test_a_reset_that_always_fails(fault, tmp_path):
    manager = EnvManager(counters(4, tmp_path, faults={"reset": fault}), max_retry=3, **TIMEOUTS)
    with pytest.raises(ERRORS[fault]):
        manager.launch()
    assert events(tmp_path, 2).count("reset") == 3
    assert manager.closed and manager.env_states[2] is EnvState.ERROR


@pytest.mark.parametrize("fault", ERRORS)
def test_steps_that_fail(fault):
    with launched(counters(), max_retry=2, **TIMEOUTS) as manager:
        manager.set_attr(2, "gain", 5)
        for _ in range(2):  # a good step in between starts the count again
            assert manager.step({2: 0})[2].reward == 5
            timestep = manager.step({2: ACTION[fault]})[2]
            assert (timestep.truncated, timestep.reward, timestep.obs[1]) == (True, 0, 1)
            assert ERRORS[fault].__name__ in timestep.info["restart_cause"]
            eventually(lambda: 2 in manager.ready_obs)
        with pytest.raises(ERRORS[fault]):
            manager.step({1: 0, 2: ACTION[fault]})
        assert manager.env_states[2] is EnvState.ERROR
        assert list(manager.step({0: 0})) == [0, 1]
        manager.reset({2: None})
        assert manager.step({2: 0})[2].reward == 5


def test_an_idle_worker_dies():
    with launched(counters(), max_retry=2, num_workers=2) as manager:
        sigkill(pid := manager.worker_pids[0])
        eventually(lambda: gone(pid))
        assert [timestep.truncated for timestep in manager.step({0: 0, 2: 0}).values()] == [1, 0]
        assert "SIGKILL" in manager.step({1: 0})[1].info["restart_cause"]


class Odd(Counter):
    def reset(self, *, seed=None, options=None, abnormal=False):
        return (None, {"abnormal": True}) if abnormal else super().reset(seed=seed)

    def step(self, action):
        return (None, None, True, False, {"abnormal": True}) if action else super().step(0)


def test_abnormal_envs_stop_and_the_others_go_on(caplog):
    with launched([Odd] * 3, num_workers=1) as manager:
        timesteps = manager.step({0: 0, 1: 1})
        assert timesteps[1] == (None, None, True, False, True, {"abnormal": True})
        manager.reset({2: {"abnormal": True}})
        assert list(manager.env_states.values()) == ["run", "error", "error"]
        assert "env 2 has stopped" in caplog.text
        assert list(manager.ready_obs) == [0] and manager.step({0: 0})[0].reward == 2
        manager.reset({1: {}, 2: {}})
        assert list(manager.ready_obs) == [0, 1, 2]


def test_connect_timeout():
    manager = EnvManager(counters(faults={"build": "block"}), connect_timeout=1, context=QUICKEST)
    with pytest.raises(shmvec.EnvTimeoutError, match="env 2: building"):
        manager.launch()


def test_a_seed_waits_for_no_env_and_spares_the_reset_under_way():
    with launched(counters(2, faulty=None, length=1), wait_num=1, close_timeout=0.1) as manager:
        assert list(manager.step({0: ACTION["block"], 1: 0})) == [1]
        manager.seed(50)
        for seed in (1, 51):
            eventually(lambda: 1 in manager.ready_obs)
            assert manager.step({1: 0})[1].obs[0] == seed


class Unlucky(Counter):
    def reset(self, *, seed=None, options=None):
        self.note(f"seed={seed}")
        if len([event for event in self.events() if "=" in event]) in (2, 3):
            raise OSError
        return super().reset(seed=seed)


def test_a_renewed_env_keeps_its_seed_until_a_reset_succeeds(tmp_path):
    with launched([partial(Unlucky, 0, tmp_path)], max_retry=3, retry_type="renew") as manager:
        manager.reset()
    first, second, third, fourth = (event for event in events(tmp_path, 0) if "=" in event)
    assert (first, second) == ("seed=0", "seed=None") and second != third == fourth


def test_an_env_that_has_crashed_keeps_its_new_seed_through_failed_resets(tmp_path):
    with launched([partial(Unlucky, 0, tmp_path)], max_retry=3, retry_waiting_time=0) as manager:
        manager.step({0: ACTION["exit"]})
        seed = manager.ready_obs[0][0]
    assert [event for event in events(tmp_path, 0) if "=" in event][1:] == [f"seed={seed}"] * 3


def test_reset_takes_a_dict_by_env():
    with EnvManager(counters(2)) as manager:
        manager.launch()
        with pytest.raises(TypeError, match="dict of keywords by env"):
            manager.reset([None, {"seed": 1}])


def test_an_error_that_a_reset_drops_is_logged(caplog):
    env_fns = [Counter, partial(Counter, length=1)]
    with EnvManager(env_fns) as manager:
        manager.launch()
        manager.set_attr(1, "faults", {"reset": "raise"})
        assert manager.step({1: 0})[1].done
        manager.set_attr(1, "faults", {})  # it waits for the reset in the background
        manager.reset({1: None})
        assert manager.env_states[1] == EnvState.RUN
    assert "env 1 is reset" in caplog.text and "KeyError" in caplog.text


@pytest.mark.parametrize("delay", [0, 0.3])
def test_a_step_that_fails_after_a_reset_has_dropped_it_is_logged(delay, caplog):
    class Late(Counter):
        def step(self, action):
            time.sleep(action * (0.1 + 0.3 - delay))
            return super().step(ACTION["raise"] * action)

    with launched([Late] * 2, wait_num=1, step_wait_timeout=0) as manager:
        assert list(manager.step({0: 0, 1: 1})) == [0]
        time.sleep(delay)
        manager.reset()
        assert list(manager.ready_obs) == [0, 1]
    assert len(caplog.records) == 1 and "env 1" in caplog.text and "no such joint" in caplog.text


def test_an_abnormal_step_counts_whatever_it_holds():
    class Broken(Counter):
        def step(self, action):
            info = {"abnormal": True, "error": Stubborn("jam", "elbow")}
            return None, None, np.ones(2, bool), False, info

    with shmvec.EnvManager([Broken], max_retry=3) as manager:
        manager.launch()
        (timestep,) = manager.step({0: 0}).values()
        assert timestep.done and "jam at elbow" in timestep.info["error"]
        assert manager.env_states == {0: "error"}
        manager.reset()
        assert list(manager.ready_obs) == [0]
