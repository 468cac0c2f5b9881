import os
from functools import partial

import numpy as np
import pytest
from envs import (
    SEGFAULT,
    UNSIZED_SPACES,
    Counter,
    Sampler,
    action_for,
    counters,
    events,
    program_pids,
)
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from support import assert_same, eventually, gone, sigkill, vector

import shmvec

STILL = [0] * 4
CAUSES = {"raise": "KeyError", "segfault": SEGFAULT, "block in C": "EnvTimeoutError"}


def kill(envs, env):
    pid = envs.worker_pids[env]
    sigkill(pid)
    eventually(lambda: gone(pid))


@pytest.mark.parametrize("fault", CAUSES)
def test_a_failed_step_truncates_and_the_env_starts_anew(setup, fault, tmp_path):
    hit = np.array([False, False, fault != "raise" and setup["num_workers"] == 2, True])
    with vector(counters(4, tmp_path), max_restarts=1, step_timeout=0.4, **setup) as envs:
        envs.set_attr("gain", 5)
        envs.set_attr("gain", 10)
        envs.reset(seed=0)
        envs.step(STILL)[0][:] = -1  # the user may edit a batch
        observations, rewards, terminated, truncated, infos = envs.step(action_for(fault, 3))
        assert observations[:, :2].tolist() == [[i, 1 if hit[i] else 2] for i in range(4)]
        assert rewards.tolist() == np.where(hit, 0, 20).tolist() and not terminated.any()
        for flags in (truncated, infos["restarted"], infos["_restarted"]):
            assert_same(flags, hit)
        assert all(CAUSES[fault] in cause for cause in infos["restart_cause"][hit])

        observations, _, _, truncated, infos = envs.step(STILL)
        assert observations[:, 1].tolist() == np.where(hit, 0, 3).tolist()
        assert (observations[:, 0] != range(4)).tolist() == hit.tolist()
        assert not truncated.any() and not infos
        assert envs.step(STILL)[1].tolist() == np.where(hit, 10, 40).tolist()
        assert events(tmp_path, 3).count("step") == 3

        with pytest.raises((KeyError, shmvec.WorkerDiedError, shmvec.EnvTimeoutError)):
            envs.step(action_for(fault, 3))


def test_same_step():
    with vector(counters(), max_restarts=1, autoreset_mode=AutoresetMode.SAME_STEP) as envs:
        envs.reset(seed=0)
        envs.step(STILL)
        observations, _, _, truncated, infos = envs.step(action_for("exit", 1))
        assert observations[:, 1].tolist() == [2, 0, 2, 2]
        assert truncated[1] and infos["restarted"][1] and infos["final_info"]["restarted"][1]
        assert infos["final_obs"][1][:2].tolist() == [1, 1]
        assert envs.step(STILL)[1].tolist() == [3, 1, 3, 3]


def test_disabled_and_reproducible_seeds():
    seeds = []
    for _ in range(2):
        with vector(counters(), max_restarts=2, autoreset_mode=AutoresetMode.DISABLED) as envs:
            envs.reset(seed=0)
            for _ in range(2):
                truncated = envs.step(action_for("raise", 1))[3]
                seeds.append(envs.reset(options={"reset_mask": truncated})[0][1, 0])
    assert seeds[:2] == seeds[2:] and len({1, *seeds}) == 3


@pytest.mark.parametrize("fault", CAUSES)
def test_a_failed_reset_is_tried_again(fault, tmp_path):
    env_fns = counters(4, tmp_path, faults={"reset": fault}, times=2)
    with vector(env_fns, max_restarts=2, reset_timeout=0.3, num_workers=2) as envs:
        observations, infos = envs.reset(seed=0, options={"level": 1})
        assert observations[:, 0].tolist() == [0, 1, 2, 3]
        assert infos["restarted"][2] and infos["options"]["_level"].all()
        assert not envs.step(STILL)[3].any()


def test_an_idle_death_is_reported_by_the_next_step():
    with vector(counters(), max_restarts=3, num_workers=2) as envs:
        envs.reset(seed=0)
        envs.step(STILL)
        kill(envs, 0)
        assert envs.get_attr("gain") == (1,) * 4
        assert envs.reset(options={"reset_mask": np.arange(4) == 0})[0][:, 1].tolist() == [
            0,
            1,
            1,
            1,
        ]
        assert envs.step(STILL)[3].tolist() == [False, True, False, False]
        kill(envs, 3)
        assert envs.reset(seed=10)[0][:, 0].tolist() == [10, 11, 12, 13]


def test_sharing_a_worker_costs_no_restart():
    with vector(counters(), max_restarts=1, num_workers=1) as envs:
        for env in range(4):
            envs.reset()
            assert envs.step(action_for("exit", env))[3].all()


class Fragile(Counter):
    def __init__(self, folder, fault):
        super().__init__(0, folder)
        if self.events().count("build") > 1:
            Counter(faults={"build": fault})


@pytest.mark.parametrize(
    ("fault", "error"), [("raise", KeyError), ("block", shmvec.EnvTimeoutError)]
)
def test_an_env_that_cannot_be_built_again(fault, error, tmp_path):
    with vector([partial(Fragile, tmp_path, fault)], max_restarts=1, step_timeout=0.1) as envs:
        envs.reset()
        with pytest.raises(error):
            envs.step(action_for("exit", 0, 1))
    assert events(tmp_path, 0).count("build") == 2


class Torn(Sampler):
    def step(self, action):
        result = super().step(action)
        if self.np_random.random() < 0.3:
            result[0]["image"] = Crash()
        return result


class Crash:
    def __array__(self, dtype=None, copy=None):
        os._exit(1)


def test_leaves_without_a_column_are_restored_too():
    space = spaces.Dict(UNSIZED_SPACES["mixed"].spaces)
    with vector([partial(Torn, space)], max_restarts=100) as envs:
        previous, restarts = envs.reset(seed=0)[0], 0
        for _ in range(30):
            observations, *_, infos = envs.step(envs.action_space.sample())
            if "restarted" in infos:
                restarts += 1
                assert_same(observations, previous)
            previous = observations
    assert restarts > 2


def test_only_the_dead_workers_programs_are_ended(tmp_path):
    with vector(counters(2, tmp_path, programs=True), max_restarts=1) as envs:
        envs.reset()
        before = program_pids(tmp_path)
        doomed = [int(pid) for pid in (tmp_path / "programs0").read_text().split()]
        envs.step(action_for("segfault", 0, 2))
        eventually(lambda: all(map(gone, doomed)))
        assert not any(map(gone, set(before) - set(doomed)))


def test_bad_results_and_steps_before_reset_are_not_restarted():
    with vector(counters(), max_restarts=5) as envs:
        with pytest.raises(KeyError):
            envs.step(action_for("raise", 0))
        envs.reset()
        envs.set_attr("observe", lambda: None)
        with pytest.raises(ValueError, match="observation is None"):
            envs.step(STILL)


def test_a_restart_uses_the_factory_as_it_was_at_the_start(context):
    def make():
        env = Counter()
        env.gain = level * settings["scale"]
        return env

    level, settings = 2, {"scale": 3}
    with vector([make], context=context, max_restarts=2) as envs:
        level, settings["scale"] = 5, 7
        envs.reset()
        for fault in ("raise", "exit"):
            envs.step(action_for(fault, 0, 1)), envs.reset()
            assert envs.get_attr("gain") == (6,)
