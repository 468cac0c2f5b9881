"""Small forms of the envs that are not Gymnasium's."""

from collections import OrderedDict

import gymnasium
import numpy as np


class Robot:
    """As in robosuite: no spaces, a generator that a sampler shares, and `done` at the horizon."""

    horizon, ignore_done, seed, gain = 4, False, None, 1.0

    def __init__(self):
        self.rng = self.samplers_rng = np.random.default_rng()
        self.closed = False

    @property
    def action_spec(self):
        return -np.ones(2), np.ones(2)

    def observation_spec(self):
        return OrderedDict(place=self.place.copy(), image=np.zeros((2, 2, 3), np.uint8), angle=0.5)

    def reset(self, start=None):
        self.timestep, self.done = 0, False
        drawn = np.array([self.samplers_rng.random(), np.random.random()])
        self.place = drawn if start is None else np.array(start, float)
        return self.observation_spec()

    def step(self, action):
        assert not self.done
        self.timestep, self.place = self.timestep + 1, self.place + self.gain * action
        self.done = self.timestep >= self.horizon
        return self.observation_spec(), self.place[0], self.done, {}

    def describe(self, prefix):
        return f"{prefix} {self.gain}"

    def close(self):
        self.closed = True


class Benchmark:
    """As in LIBERO: it holds a robosuite env, has `seed()`, and its `done` means success."""

    def __init__(self):
        self.env = Robot()

    def seed(self, seed):
        self.env.samplers_rng = np.random.default_rng(seed)
        np.random.seed(seed)

    def reset(self):
        return self.env.reset()

    def step(self, action):
        observation, reward, _, info = self.env.step(action)
        return observation, reward, reward > 2, info


def gym_space(name, **attributes):
    return type(name, (), {"__module__": f"gym.spaces.{name.lower()}", **attributes})()


class OldCartPole:
    """As in Gym 0.21."""

    def __init__(self):
        self._env, self._seed = gymnasium.make("CartPole-v1", max_episode_steps=12), None
        box = self._env.observation_space
        self.observation_space = gym_space(
            "Box", low=box.low, high=box.high, shape=(4,), dtype="f4"
        )
        self.action_space = gym_space("Discrete", n=2)

    def seed(self, seed=None):
        self._seed = seed

    def reset(self):
        seed, self._seed = self._seed, None
        return self._env.reset(seed=seed)[0]

    def step(self, action):
        observation, reward, terminated, truncated, _ = self._env.step(action)
        info = {"TimeLimit.truncated": not terminated} if truncated else {}
        return observation, reward, terminated or truncated, info


class HalfPorted(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self):
        return 0

    def step(self, action):
        return 0, 0.0, False, {}


class ThreeQuartersPorted(HalfPorted):
    def reset(self, seed=None, options=None):
        return 0, {}


class DeepMinds:
    def observation_spec(self): ...
    def action_spec(self): ...
    def reset(self): ...
    def step(self, action): ...


class Kitchen:
    """As in LIBERO: a state is set in mid-air, and settles within five steps."""

    def seed(self, seed):
        np.random.seed(seed)

    def reset(self):
        return self.set_init_state(np.random.random(2))

    def set_init_state(self, state):
        self.height, self.reach = state
        return {"state": np.array([self.height, self.reach])}

    def step(self, action):
        observation = self.set_init_state([max(0, self.height - 1), self.reach + action[0]])
        return observation, 0.0, self.check_success(), {}

    def check_success(self):
        return bool(self.reach > 100)
