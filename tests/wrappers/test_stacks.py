"""The stacks that trainers use, on real envs, against Gymnasium's wrappers in SyncVectorEnv."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from support import assert_identical, vector
from workloads import WRAPPED

from shmvec import wrappers


def run(envs, steps):
    with closing(envs):
        envs.action_space.seed(0)
        first = envs.reset(seed=0)
        return first, [envs.step(envs.action_space.sample()) for _ in range(steps)]


@pytest.mark.parametrize("key", ["cheetah_ppo", "pong_stack", "atari"])
@pytest.mark.slow(keep=1)
def test_a_stack_in_any_vector_env(key):
    workload = WRAPPED[key]
    expected = run(SyncVectorEnv([workload.plain] * 2), 20)
    assert_identical(run(vector([workload.make] * 2, num_workers=1), 20), expected)
    assert_identical(run(AsyncVectorEnv([workload.make] * 2), 20), expected)


class Watcher(gymnasium.ObservationWrapper):
    def observation(self, observation):
        assert observation.shape == (210, 160, 3)
        return observation


@pytest.mark.parametrize(
    ("inner", "options"),
    [
        (Watcher, {}),
        (partial(gymnasium.wrappers.TimeLimit, max_episode_steps=150), {"scale_obs": True}),
        (None, {"frame_skip": 1, "noop_max": 0, "grayscale_newaxis": True}),
        (None, {"grayscale_obs": False, "screen_size": (64, 96), "terminal_on_life_loss": True}),
        (None, {"screen_size": (80, 105)}),
    ],
)
@pytest.mark.filterwarnings("error")
@pytest.mark.slow(keep=2)
def test_atari_preprocessing(inner, options):
    histories = []
    for module in (wrappers, gymnasium.wrappers):
        env = gymnasium.make("ale_py:ALE/Breakout-v5", frameskip=1, render_mode="rgb_array")
        with module.AtariPreprocessing(inner(env) if inner else env, **options) as env:
            history = [env.reset(seed=0)]
            for action in np.random.default_rng(0).integers(0, 4, 120):
                history.append(result := env.step(action))
                if result[2] or result[3]:
                    history.append(env.reset())
            histories.append([history, env.render(), env.unwrapped.step(0)])
    assert_identical(*histories)
