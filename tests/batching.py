"""Batched envs for the tests, and their oracle: the same batches side by side in one process."""

import copy
from functools import partial

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from support import assert_same

import shmvec


def syncs(make, sizes, mode="NextStep"):
    return [partial(SyncVectorEnv, [make] * size, autoreset_mode=mode) for size in sizes]


class Arena(VectorEnv):
    """Row i observes its steps, and ends after 2 + i of them. It reuses all of its arrays."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    single_observation_space = spaces.Box(0, 1e9, (2,))
    single_action_space = spaces.Discrete(3)

    def __init__(self, num_envs, info=dict):
        self.num_envs, self.info = num_envs, info
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.state, self.ended = np.zeros((2, num_envs)).T, np.zeros(num_envs, np.int8)

    def reset(self, *, seed=None, options=None):
        self.state[:], self.ended[:] = (0, seed or 0), 0
        return self.state, {}

    def step(self, actions):
        self.actions = actions
        self.state[:, 0] = np.where(self.ended, 0, self.state[:, 0] + 1)
        self.ended[:] = 2 * (self.state[:, 0] == 2 + np.arange(self.num_envs))
        return self.state, actions, self.ended, [False] * self.num_envs, self.info()


def by_key(value):
    """The order of an info's keys depends on which rows share a batch."""
    if isinstance(value, dict):
        return {key: by_key(value[key]) for key in sorted(value)}
    return tuple(map(by_key, value)) if type(value) is tuple else value


def joined(parts):
    if isinstance(parts[0], dict):
        return {key: joined([each[key] for each in parts]) for key in parts[0]}
    return np.concatenate([np.asarray(each) for each in parts])


def check_side_by_side(env_fns, steps=40, **options):
    """For batches whose infos always have the same keys. Returns how many episodes have ended."""
    with shmvec.ShmVectorEnv(env_fns, **options) as envs:
        batches = [make() for make in env_fns]
        firsts = np.cumsum([0] + [each.num_envs for each in batches]).tolist()
        envs.action_space.seed(0)
        got = [envs.reset(seed=7)]
        parts = [each.reset(seed=7 + first) for each, first in zip(batches, firsts, strict=False)]
        want = [tuple(map(joined, zip(*parts, strict=True)))]
        for _ in range(steps):
            got.append(envs.step(actions := envs.action_space.sample()))
            shares = zip(batches, np.split(actions, firsts[1:-1]), strict=True)
            parts = copy.deepcopy([each.step(own) for each, own in shares])
            observations, rewards, *rest = map(joined, zip(*parts, strict=True))
            want.append((observations, rewards.astype(float), *rest))
        for each in batches:
            each.close()
    assert_same(got, want)
    return sum((step[2] | step[3]).sum() for step in got[1:])
