"""Recordings of batched envs."""

from functools import partial

import diaries
import gymnasium
import numpy as np
import pytest
from batching import syncs
from model_fronts import FAULT_ACTIONS, STEPS, Ledger
from support import vector

import shmvec
from shmvec.recording import Dataset, Recorder


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_episodes_equal_the_envs_own_diaries(mode, tmp_path):
    envs = vector(
        syncs(partial(diaries.Diarist, diaries.NESTED), [3, 2], mode), autoreset_mode=mode
    )
    assert diaries.check(tmp_path, diaries.NESTED, diaries.record(envs, tmp_path))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("total", [None, 6])
def test_rollouts_are_recorded(total, mode, tmp_path):
    make = partial(diaries.Diarist, space := gymnasium.spaces.Discrete(9))
    with Recorder(vector(syncs(make, [2, 2], mode), autoreset_mode=mode), tmp_path) as envs:
        envs.reset(seed=0)
        for each in total, total, total, None:
            envs.rollout(lambda observations, rows: observations, 9, total_steps=each)
        written = envs.get_attr("diary")
    assert diaries.check(tmp_path, space, written)


@pytest.mark.parametrize("restarts", [0, 1])
def test_a_failing_batch_costs_the_others_no_ending(restarts, tmp_path):
    inner = vector(
        syncs(Ledger, [2, 1], "SameStep"), autoreset_mode="SameStep", max_restarts=restarts
    )
    with Recorder(inner, tmp_path) as envs:
        envs.reset()
        envs.step([20, 1, 1])
        if restarts:
            envs.step([20, 1, FAULT_ACTIONS["raise"]])
        else:
            with pytest.raises(KeyError):
                envs.step([20, 1, FAULT_ACTIONS["raise"]])
    found = sorted((each.terminated, each.observations[-1, STEPS]) for each in Dataset(tmp_path))
    assert found == [(False, 1), (False, 1 + restarts), (True, 2)]


def test_the_origin_is_one_rows_spec(tmp_path):
    with Recorder(shmvec.make_vec("CartPole-v1", 4, "vector_entry_point"), tmp_path) as envs:
        envs.reset(seed=0)
        rollout = envs.rollout(lambda observations, rows: np.ones(len(rows), int), 30)
    (run,) = (dataset := Dataset(tmp_path)).runs
    assert run["spec"]["id"] == "CartPole-v1" and "num_envs" not in run["spec"]["kwargs"]
    assert not run["spec_is_exact"]  # so `to_minari` does not take it for the single env's
    assert sum(len(each.rewards) for each in dataset) == rollout.valid.sum()
