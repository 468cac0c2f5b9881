"""Stable-Baselines3's AtariWrapper is the oracle."""

import inspect
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from support import assert_same

from shmvec.integrations.sb3 import AtariWrapper
from shmvec.native.screens import has_only, look_up_pairs


def inverted(env):
    return gymnasium.wrappers.TransformObservation(env, lambda frame: 255 - frame, None)


@pytest.mark.parametrize(
    ("game", "inner", "options"),
    [
        ("BreakoutNoFrameskip-v4", Monitor, {}),
        ("SeaquestNoFrameskip-v4", Monitor, {"action_repeat_probability": 0.25, "frame_skip": 3}),
        ("ALE/SpaceInvaders-v5", Monitor, {"noop_max": 0, "frame_skip": 2, "screen_size": 64}),
        ("ALE/Freeway-v5", Monitor, {"frame_skip": 1, "screen_size": 200, "clip_reward": False}),
        ("PongNoFrameskip-v4", inverted, {"terminal_on_life_loss": False}),
    ],
)
def test_same_results(game, inner, options):
    runs = []
    for wrapper in AtariWrapper, atari_wrappers.AtariWrapper:
        # With this limit, games also end in the middle of a skip.
        env = gymnasium.make(f"ale_py:{game}", max_num_frames_per_episode=501)
        with closing(wrapper(inner(env), **options)) as env:
            env.action_space.seed(0)
            runs.append([env.observation_space, env.reset(seed=1)])
            for _ in range(300):
                runs[-1].append(result := env.step(env.action_space.sample()))
                result[4].get("episode", {}).pop("t", None)
                if any(result[2:4]):
                    runs[-1].append(env.reset())
            assert is_wrapped(env, atari_wrappers.WarpFrame)
            assert env.unwrapped.step(0)[0].shape[2] == 3
    assert_same(*runs)


def test_same_arguments():
    ours, theirs = (
        [(each.name, each.default) for each in inspect.signature(cls).parameters.values()]
        for cls in (AtariWrapper, atari_wrappers.AtariWrapper)
    )
    assert ours == theirs


RUNS = st.lists(st.tuples(st.integers(0, 255), st.integers(1, 40)), min_size=1, max_size=6)


@given(RUNS, RUNS)
def test_the_kernels_equal_numpys_indexing(first, second):
    first, second = (np.repeat(*np.uint8(runs).T) for runs in (first, second))
    second = np.resize(second, first.shape)
    table = np.random.default_rng(0).integers(0, 256, (256, 256), np.uint8)
    assert_same(look_up_pairs(table, first, second), table[first, second])
    known = np.isin(np.arange(256), first).astype(np.uint8)
    assert has_only(first, known)
    for colour in first:
        assert not has_only(first, known * (np.arange(256) != colour))
