"""The global generators of `np.random`, `random` and torch: what each worker seeds them with."""

import copy
import itertools
import random
import sys
import weakref
from collections import Counter

import numpy as np

# NumPy's Mersenne Twister never uses the low 31 bits of its first word again, and seeding replaces
# them. So a mark there changes no number, and shows whether the script has seeded anew.
_UNUSED_BITS, _MARK = 0x7FFFFFFF, 0x5EEDED

_claims = Counter[tuple[int, ...]]()  # by the numbers that np.random would draw next
_owners: "weakref.WeakValueDictionary[tuple[int, ...], Entropy]" = weakref.WeakValueDictionary()


class Entropy:
    """In the caller: what one engine's workers derive their seeds from.

    It follows from the caller's `np.random`, so a seeded script repeats, and leaves that stream as
    it is. It differs from that of every engine which is still open, or has been made since
    `np.random` was last seeded.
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
    """Marks it too. A generator that has no room for a mark counts as never seeded anew."""
    with generator.lock:
        state: dict = dict(generator.state)
        if state["bit_generator"] != "MT19937" or state["state"]["pos"] == 0:
            return True
        word = int(state["state"]["key"][0])
        state["state"]["key"][0] = word & ~_UNUSED_BITS | _MARK
        generator.state = state
    return word & _UNUSED_BITS == _MARK


def seed_worker(entropy: tuple[int, ...], start: int) -> None:
    """Gives a new process streams of its own. `start` tells it from the engine's other ones."""
    seed_globals(random.Random(f"{list(entropy)} {start}").getrandbits(32))


def seed_globals(seed: int) -> None:
    """As `np.random.seed`, `random.seed` and, if torch has been imported, its `manual_seed` do."""
    np.random.seed(seed if seed < 2**32 else np.random.SeedSequence(seed).generate_state(4))
    random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed % 2**64)
