"""What the tests of rollouts and of reset_ahead share: their oracles above all."""

import copy
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import SPACES, Sampler
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array
from support import assert_identical, assert_same

import shmvec
from shmvec.engine.options import derived_seed

MODES = pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])


class Uneven(Sampler):
    def reset(self, **arguments):
        time.sleep(np.random.choice([0, 0.004]))
        return super().reset(**arguments)


def still(observations, rows):
    return np.zeros(len(rows.env_ids), int)


def row_of(value, *index):
    """Of a rollout's field, or of a batch. An info's mask tells where it has a value."""
    if isinstance(value, dict):
        shown = [k for k in value if value.get(f"_{k}") is None or value[f"_{k}"][index]]
        return {k: row_of(value[k], *index) for k in sorted(shown) if not k.startswith("_")}
    return tuple(row_of(each, *index) for each in value) if type(value) is tuple else value[index]


def split(space, batch, count):
    """Into each env's value."""
    if isinstance(space, spaces.Dict):
        parts = {key: split(each, batch[key], count) for key, each in sorted(space.items())}
        return [{key: part[env] for key, part in parts.items()} for env in range(count)]
    if isinstance(space, spaces.Tuple):
        return list(zip(*map(split, space, batch, [count] * len(space)), strict=True))
    return list(batch)


def check_rollout(envs, oracle, first, steps, **options):
    """Returns the oracle's last observations."""
    space, count = envs.single_action_space, envs.num_envs
    drawn = [[space.sample() for _ in range(count)] for _ in range(steps)]
    seen = {}

    def batch(actions):
        return concatenate(space, actions, create_empty_array(space, len(actions)))

    def policy(observations, rows):
        cells = list(zip(rows.steps.tolist(), rows.env_ids.tolist(), strict=True))
        each = split(envs.single_observation_space, observations, len(cells))
        seen.update(zip(cells, each, strict=True))
        return batch([drawn[t][env] for t, env in cells])

    rollout = envs.rollout(policy, steps, **options)
    observed = partial(split, envs.single_observation_space, count=count)
    before = observed(first)
    for t in range(steps):
        first, *columns, infos = oracle.step(batch(drawn[t]))
        ours = rollout.rewards[t], rollout.terminations[t], rollout.truncations[t]
        assert_identical(ours, tuple(columns))
        for env, after in enumerate(observed(first)):
            assert_same(seen[t, env], before[env])
            assert_same(row_of(rollout.observations, t, env), before[env])
            assert_same(row_of(rollout.observations, t + 1, env), after)
            assert_same(row_of(rollout.actions, t, env), split(space, batch(drawn[t]), count)[env])
            np.testing.assert_equal(row_of(rollout.infos, t, env), row_of(infos, env))
        before = observed(first)
    assert len(seen) == steps * count and not rollout.restarted.any()
    assert_same(envs.observations, first)
    return first


class TakingTurns(gymnasium.Wrapper):
    """What one row should give under reset_ahead."""

    def __init__(self, env_fn):
        super().__init__(env_fn())
        self.first, self.spare = self.env, env_fn()

    def reset(self, *, seed=None, options=None):
        if seed is not None and self.env is not self.first:
            self.env, self.spare = self.spare, self.env
        if seed is not None or options is not None:  # the tests' own resets have one of these
            self.prepared = self.spare.reset(seed=None if seed is None else derived_seed(seed, 0))
            return self.env.reset(seed=seed, options=options)
        self.env, self.spare = self.spare, self.env
        result, self.prepared = self.prepared, self.spare.reset()
        return result


class Masked(Sampler):
    """Takes a random time. Its info has a mask, in a buffer that it reuses and `render` spoils."""

    def __init__(self, space=SPACES["vector"]):
        super().__init__(space)
        self.action_space, self.mask = spaces.Discrete(3), np.zeros(3, bool)

    def masked(self, *result):
        time.sleep(np.random.choice([0, 0, 0.002 * shmvec.env_index(default=0)]))
        self.mask[:] = np.arange(3) == self.np_random.integers(3)
        return *result, {"mask": self.mask}

    def reset(self, **arguments):
        return self.masked(super().reset(**arguments)[0])

    def step(self, action):
        assert self.mask[action]
        return self.masked(*super().step(action)[:4])

    def render(self):
        allowed = self.mask.argmax()
        self.mask[:] = False
        self.mask = np.arange(3) == allowed


def allowed(observations, rows):
    assert rows.infos["_mask"].all()
    actions = rows.infos["mask"].argmax(1)
    rows.keep(twice=2.0 * actions, env=rows.env_ids, start=rows.starts)
    return actions


def plain_loop(env, seed, number):
    """Yields what `Rollout.transitions` should have, for the policy `allowed`."""
    (observation, info), start = env.reset(seed=seed), True
    while True:
        action = info["mask"].argmax()
        following, reward, terminated, truncated, info = env.step(action)
        extras = {"env": number, "start": start, "twice": 2.0 * action}
        yield copy.deepcopy((observation, action, reward, following, terminated, truncated, extras))
        start = terminated or truncated
        observation, info = env.reset() if start else (following, info)
