"""Small forms of the simulators that keep one world for each process, or ignore their seed."""

import os
import random
import threading
import time

import gymnasium
import numpy as np
from gymnasium import spaces

LENGTH = 6


class Walk(gymnasium.Env):
    """A sound env: a walk from a start that the seed chooses."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.world, self.render_mode = {}, render_mode

    def start(self):
        return self.np_random.random()

    def stride(self, action):
        return action

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.world.update(place=self.start(), steps=0)
        return np.array([self.world["place"]]), {}

    def step(self, action):
        world = self.world
        world.update(place=world["place"] + self.stride(action), steps=world["steps"] + 1)
        return np.array([world["place"]]), world["place"], world["steps"] >= LENGTH, False, {}


WORLD, OPEN, LICENCE = {}, [], threading.Lock()


class Tenant(Walk):
    """As with PyBullet's default client, all envs of a process live in one world."""

    def __init__(self):
        self.world = WORLD


class Counted(Walk):
    def __init__(self):
        super().__init__()
        OPEN.append(self)

    def close(self):
        OPEN.remove(self)


class Emulator(Counted):
    """As in stable-retro."""

    def __init__(self):
        if OPEN:
            raise RuntimeError("only one emulator may run in a process")
        super().__init__()


class Clocked(Counted):
    """As with libsumo, it waits for a clock that another env has taken over."""

    def stride(self, action):
        while OPEN[-1] is not self:
            time.sleep(0.01)
        return action


class Third(Counted):
    """Two may share a process, but not three."""

    def start(self):
        return super().start() + (len(OPEN) > 2)


class Exclusive(Walk):
    """No process can ever build a second."""

    def __init__(self):
        LICENCE.acquire()
        super().__init__()


class Dicey(Walk):
    def start(self):
        return random.random()

    def stride(self, action):
        return action + np.random.random()


class Fickle(Walk):
    def start(self):
        return random.SystemRandom().random()


class Slippery(Walk):
    """Only its last step is out of the seed's reach."""

    def stride(self, action):
        return action + (self.world["steps"] == LENGTH - 1) * random.SystemRandom().random()


class Deaf(Walk):
    """As in Meta-World, each instance goes through the same starts, whatever the seed."""

    def __init__(self):
        super().__init__()
        self.starts = np.random.default_rng(0)

    def start(self):
        return self.starts.random()


class Heavy(Walk):
    """Each instance has dynamics of its own."""

    def stride(self, action):
        return os.getpid()


class Warming(Walk):
    """As in PyBullet's own envs, the steps after the first reset are a little different."""

    resets = 0

    def start(self):
        self.resets += 1
        return super().start()

    def stride(self, action):
        return action + 1e-9 * (self.resets == 1)


class Fixed(Walk):
    def start(self):
        return 0.0


def normalised():
    return gymnasium.wrappers.NormalizeObservation(Walk())


def uninstalled():
    raise gymnasium.error.DependencyNotInstalled("Box2D is not installed")


gymnasium.register("Tenant-v0", Tenant)
gymnasium.register("Emulator-v0", Emulator)
gymnasium.register("Clocked-v0", Clocked)
gymnasium.register("Uninstalled-v0", uninstalled)
gymnasium.register("VectorOnly-v0", vector_entry_point="batching:Arena")
