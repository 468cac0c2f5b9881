"""Stable-Baselines3's own VecFrameStack is the oracle."""

import copy
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from envs import Sampler
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common import vec_env
from strategies import DISGUISES
from support import assert_identical, check_documented

from shmvec.integrations.sb3 import ShmVecEnv, VecFrameStack

boxes = st.builds(
    partial(spaces.Box, 0, 255),
    st.lists(st.sampled_from([1, 1, 3, 4, 5]), min_size=1, max_size=3).map(tuple),
    st.sampled_from([np.uint8, np.uint8, np.int16, np.float32, np.float64]),
)


class Disguising(vec_env.VecEnvWrapper):
    def __init__(self, envs, change):
        super().__init__(envs)
        self.change = change

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.change(*self.venv.step_wait())


def history(envs, keep=lambda result: result):
    with closing(envs):
        envs.seed(0)
        envs.action_space.seed(0)
        actions = [envs.action_space.sample()] * envs.num_envs
        results = [repr(envs.observation_space)]
        for _ in range(2):
            results += [keep(envs.reset()), *(keep(envs.step(actions)) for _ in range(12))]
        return results


def check_equal(make, *arguments):
    expected = history(vec_env.VecFrameStack(make(), *arguments), copy.deepcopy)
    assert_identical(history(VecFrameStack(make(), *arguments)), expected)
    return expected


@given(
    boxes | st.dictionaries(st.sampled_from("abc"), boxes, min_size=1).map(spaces.Dict),
    st.sampled_from([1, 2, 4, 4]),
    st.sampled_from([None, "first", "last"]),
)
@pytest.mark.filterwarnings("ignore:Treating image space")
def test_every_layout(space, depth, order):
    make = partial(vec_env.DummyVecEnv, [lambda: Sampler(copy.deepcopy(space))] * 3)
    expected = check_equal(make, depth, order)
    assert any("terminal_observation" in step[3][0] for step in expected[2:14])


@pytest.mark.parametrize("how", ["fortran", "strided", "reversed", "swapped", "wide"])
def test_batches_in_another_form(how):
    def make():
        envs = ShmVecEnv([partial(Sampler, spaces.Box(0, 255, (40, 40, 1), np.uint8))] * 2)
        return Disguising(envs, lambda batch, *rest: (DISGUISES[how](batch), *rest))

    check_equal(make, 4)


def test_a_missing_terminal_observation_is_warned_about():
    def make():
        envs = vec_env.DummyVecEnv([partial(Sampler, spaces.Box(0, 1, (2,)))])
        return Disguising(envs, lambda *result: (*result[:3], [{}]))

    with pytest.warns(UserWarning, match="terminal_observation"):
        history(VecFrameStack(make(), 3))
        check_equal(make, 3)


def test_it_is_documented():
    check_documented(VecFrameStack)
