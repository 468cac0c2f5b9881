"""The calls with which the caller takes an env's snapshot, restores one, or sets an env's state."""

import gc
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from shmvec.errors import SnapshotError
from shmvec.native.control_block import Phase
from shmvec.worker.generators import seed_globals
from shmvec.worker.hosted_env import Apply, HostedEnv
from shmvec.worker.pickling import dumps_reply


@dataclass
class TakeSnapshot:
    """Forks the snapshot that has this `number` in the process table."""

    number: int

    def __call__(self, hosted: HostedEnv) -> bytes:
        if hosted.is_new:
            raise SnapshotError("it has been restarted, and has yet to start an episode")
        was_copied, hosted.is_copied = hosted.is_copied, True
        try:
            hosted.take_snapshot(self.number)
        except Exception:
            hosted.is_copied = was_copied
            raise
        return dumps_reply(None)


@dataclass
class Restored:
    """The first call of a snapshot's copy. With a `seed`, it seeds the copy's generators."""

    seed: int | None

    def __call__(self, hosted: HostedEnv) -> bytes:
        if not hosted.is_copied:
            raise SnapshotError("its copy of the snapshot has died, and it was built anew instead")
        if self.seed is not None:
            hosted.copy_results()
            seed_generators(hosted.made, self.seed)
        return dumps_reply(None)


@dataclass
class SetState:
    """Runs the user's function, whose result becomes the env's last observation."""

    apply: Apply

    def __call__(self, hosted: HostedEnv) -> bytes:
        env = hosted.built()
        hosted.copy_results()
        hosted.enter(Phase.RESETTING)
        if hosted.is_new:  # after a restart, its wrappers would refuse a step
            env.reset(seed=hosted.next_seed)
            hosted.is_new = False
        if (observation := self.apply.run(env, hosted.made)) is None:
            raise ValueError(f"{self.apply.name} must return the env's new observation, not None")
        hosted.observation, hosted.info = observation, {}
        return dumps_reply(None)


def seed_generators(env: Any, seed: int) -> None:
    """Seeds the global generators, and each generator that `env` leads to with another number."""
    seeds = random.Random(seed)
    seed_globals(seeds.getrandbits(32))
    torch, ale = sys.modules.get("torch"), sys.modules.get("ale_py.env")
    for each in _reachable(env):
        kind = type(each)
        if issubclass(kind, np.random.Generator):
            bits = each.bit_generator
            bits.state = type(bits)(seeds.getrandbits(32)).state
        elif issubclass(kind, np.random.RandomState | random.Random):
            each.seed(seeds.getrandbits(32))
        elif torch and kind is torch.Generator:
            each.manual_seed(seeds.getrandbits(32))
        elif ale and issubclass(kind, ale.AtariEnv):
            # The emulator's generator, for sticky actions, is only seeded when a game is loaded.
            state = each.ale.cloneState()
            each.ale.setInt("random_seed", seeds.getrandbits(31))
            each.load_game()
            each.ale.restoreState(state)


def _reachable(env: Any) -> Iterator[Any]:
    """Yields the objects that `env` leads to, in an order that repeats.

    Of a class and its module it only yields the generators, since those lead to everything.
    """
    generators = np.random.Generator, np.random.RandomState, random.Random
    seen, found = {id(env)}, [env]
    for each in found:
        yield each
        if isinstance(each, type):
            module = sys.modules.get(each.__module__)
            names = *vars(each).values(), *getattr(module, "__dict__", {}).values()
            inner = [value for value in names if issubclass(type(value), generators)]
        elif type(each) is FunctionType:
            inner = list(each.__closure__ or ())
        elif type(each) is np.ndarray:
            inner = list(each.flat) if each.dtype == object else []
        else:
            inner = [] if issubclass(type(each), ModuleType) else gc.get_referents(each)
        for value in inner:
            if id(value) not in seen:
                seen.add(id(value))
                found.append(value)
