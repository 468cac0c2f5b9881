"""Seeds, saves and restores the global generators of `np.random`, `random` and torch."""

import copy
import itertools
import pickle
import random
import sys
import weakref
from collections import Counter
from typing import Any

import numpy as np

# NumPy's Mersenne Twister never uses the low 31 bits of its state's first word again, and seeding
# replaces those bits. So a mark in them changes no random number. If the mark is missing later, the
# script has seeded `np.random` again.
_UNUSED_BITS, _MARK = 0x7FFFFFFF, 0x5EEDED

# How many engines have taken their entropy from each state of `np.random`. A state is identified by
# the numbers that it would draw next.
_claims = Counter[tuple[int, ...]]()
_owners: "weakref.WeakValueDictionary[tuple[int, ...], Entropy]" = weakref.WeakValueDictionary()


class Entropy:
    """The numbers that one engine's workers derive their seeds from. They are chosen in the caller.

    The numbers follow from the state of the caller's `np.random`, so a seeded script is repeatable.
    Choosing them does not advance `np.random`. They differ from those of every engine that is still
    open, or that has been made since `np.random` was last seeded.
    """

    def __init__(self) -> None:
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        upcoming = tuple(copy.deepcopy(generator).random_raw(4).tolist())
        if not _was_marked(generator):
            _claims.clear()
        for claim in itertools.count(_claims[upcoming]):
            self.words = (*upcoming, claim - 1) if claim else upcoming
            if _owners.setdefault(self.words, self) is self:
                _claims[upcoming] = claim + 1
                break

    def release(self) -> None:
        if _owners.get(self.words) is self:
            del _owners[self.words]


def _was_marked(generator: np.random.BitGenerator) -> bool:
    """Marks the generator's state, and returns whether it had the mark already.

    A generator that has no room for a mark counts as marked, and so as never seeded again.
    """
    with generator.lock:
        state: dict = dict(generator.state)
        if state["bit_generator"] != "MT19937" or state["state"]["pos"] == 0:
            return True
        word = int(state["state"]["key"][0])
        state["state"]["key"][0] = word & ~_UNUSED_BITS | _MARK
        generator.state = state
    return word & _UNUSED_BITS == _MARK


def seed_worker(entropy: tuple[int, ...], start: int) -> None:
    """Gives a worker's new process random streams of its own.

    `start` is a number that differs for each process that the engine starts.
    """
    seed_globals(random.Random(f"{list(entropy)} {start}").getrandbits(32))


def seed_globals(seed: int) -> None:
    """Seeds `np.random`, `random` and, if torch has been imported, torch's default generator."""
    np.random.seed(seed if seed < 2**32 else np.random.SeedSequence(seed).generate_state(4))
    random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed % 2**64)


def global_states() -> dict[str, Any]:
    """Returns the state of each generator that `seed_globals` seeds. States compare with `==`."""
    states = {"numpy": pickle.dumps(np.random.get_state(legacy=False)), "random": random.getstate()}
    if torch := sys.modules.get("torch"):
        states["torch"] = bytearray(torch.get_rng_state().numpy())
    return states


def restore_globals(states: dict[str, Any]) -> None:
    """Puts back all or some of what `global_states` has returned."""
    if "numpy" in states:
        np.random.set_state(pickle.loads(states["numpy"]))
    if "random" in states:
        random.setstate(states["random"])
    if "torch" in states:
        torch = sys.modules["torch"]
        torch.set_rng_state(torch.frombuffer(states["torch"], dtype=torch.uint8))
