"""Gymnasium's vector wrappers, and the wrapper for CleanRL."""

import copy
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import SPACES, Sampler, counters
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from support import assert_same, vector

from shmvec.integrations.cleanrl import LegacyInfos

PENDULUM = partial(gymnasium.make, "Pendulum-v1", max_episode_steps=7)
CAMERA = partial(Sampler, SPACES["image"])
ROBOT = partial(Sampler, gymnasium.spaces.Dict(camera=SPACES["image"], arm=SPACES["vector"]))

CASES = {
    "NormalizeObservation": (PENDULUM, {}),
    "NormalizeReward": (PENDULUM, {}),
    "ClipAction": (PENDULUM, {}),
    "RescaleAction": (PENDULUM, {"min_action": -1, "max_action": 1}),
    "ClipReward": (PENDULUM, {"min_reward": -1}),
    "RescaleObservation": (PENDULUM, {"min_obs": 0, "max_obs": 1}),
    "TransformReward": (PENDULUM, {"func": np.negative}),
    "RecordEpisodeStatistics": (PENDULUM, {}),
    "DictInfoToList": (CAMERA, {}),
    "GrayscaleObservation": (CAMERA, {}),
    "DtypeObservation": (CAMERA, {"dtype": np.float32}),
    "ReshapeObservation": (CAMERA, {"shape": (110, 300)}),
    "VectorizeTransformObservation": (
        CAMERA,  # this one writes into the batch
        {
            "wrapper": gymnasium.wrappers.TransformObservation,
            "func": np.invert,
            "observation_space": None,
        },
    ),
    "FlattenObservation": (ROBOT, {}),
    "FilterObservation": (ROBOT, {"filter_keys": ["camera"]}),
}


@pytest.mark.parametrize("name", CASES)
def test_same_results_as_on_sync(name):
    env_fn, options = CASES[name]
    runs = []
    for base in (vector([env_fn] * 3, num_workers=2), closing(SyncVectorEnv([env_fn] * 3))):
        with base as envs:
            wrapped = getattr(wrappers, name)(envs, **options)
            wrapped.action_space.seed(0)
            runs.append([copy.deepcopy(wrapped.reset(seed=0))])
            for _ in range(20):
                runs[-1].append(copy.deepcopy(wrapped.step(wrapped.action_space.sample())))
                if "episode" in runs[-1][-1][4]:
                    del runs[-1][-1][4]["episode"]["t"]  # wall-clock time
    assert_same(*runs)


def test_legacy_infos():
    env_fns = [
        lambda length=length: gymnasium.wrappers.RecordEpisodeStatistics(
            counters(length=length)[0]()
        )
        for length in (2, 3)
    ]
    with vector(env_fns, autoreset_mode="SameStep") as base:
        envs = LegacyInfos(base)
        envs.reset()
        assert envs.step([0, 0])[4] == {}
        infos = envs.step([0, 0])[4]
    assert infos["final_observation"][0][1] == 2 and infos["final_observation"][1] is None
    assert infos["final_info"][0]["episode"]["r"] == 3 and infos["final_info"][1] is None
    assert infos["_final_observation"].tolist() == infos["_final_info"].tolist() == [True, False]
    with vector(env_fns) as base, pytest.raises(ValueError, match="SameStep"):
        LegacyInfos(base)
