"""What a front decides once it has seen the envs' spaces, and how many slots the engine needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from shmvec.native.slots import LEASABLE_SLOTS, RESERVED_SLOTS
from shmvec.spaces.layout import SMALLEST_VIEW, BatchLayout, round_up
from shmvec.system.limits import free_address_space, largest_file
from shmvec.system.resources import available_memory
from shmvec.system.segment import PAGE_BYTES, check_memory

_LEAST_TRAY = 1 << 15  # as much as a mailbox holds
_NUMBERS_IN_INFO = 16  # for each row, that a tray has room for. Unused pages cost nothing


@dataclass
class Setup:
    """A front's choices of spaces and behaviour, from which the engine readies itself for steps."""

    observations: Space  # the space of one env and not of a batch, as is `actions`
    actions: Space
    autoreset: AutoresetMode
    # In lockstep, only one step, reset or call is pending at a time, and it fails as a whole if one
    # env fails. Only in lockstep can a batch view its slot.
    lockstep: bool = False
    merge_infos: bool = True  # if False, a batch has a list with each env's info
    # Whether an env whose action space is a Dict gets its action as a tuple, in the space's order.
    keyless: bool = False
    # Whether a render mode is no sign that an env will render. Some trainers give every env one,
    # just in case.
    may_not_render: bool = False
    steps_on: bool = False  # without autoreset, an env may be stepped after its episode has ended
    # Makes the observation of a LOST step from the env's last good observation.
    cut_short: Callable[[Any], Any] | None = None
    sizes: list[int] | None = None  # if the envs are batched: each one's number of rows

    @property
    def smallest_view(self) -> int:
        """Leaves with fewer bytes in a row are copied for the user, and not viewed."""
        return (
            -(-SMALLEST_VIEW * len(self.sizes) // sum(self.sizes)) if self.sizes else SMALLEST_VIEW
        )


class Vacancies(NamedTuple):
    """Room for envs that the front builds later, each with any of the engine's factories."""

    envs: int
    names: list[str]  # the name of each factory, for error messages


def tray_bytes(setup: Setup, actions: BatchLayout, reward_shape: tuple[int, ...] | None) -> int:
    """Returns the size of each batched env's tray, or 0. A longer message is spilled."""
    action = sum(math.prod(node.shape) for node in actions.nodes if node.dtype)
    row = 8 * max(action, math.prod(reward_shape or ()) + _NUMBERS_IN_INFO)
    return round_up(_LEAST_TRAY + row * max(setup.sizes), PAGE_BYTES) if setup.sizes else 0


def count_slots(stride: int, envs: int, backups: bool, viewed: bool) -> int:
    """Returns how many slots of `stride` bytes to allocate.

    Leasable slots are added only if batches are `viewed`. They must fit within the limit on file
    size, and within half of the free memory and of the free address space.
    """
    needed = RESERVED_SLOTS if backups else 1
    check_memory(needed * stride, f"a batch of {envs} observations")
    if not viewed:
        return needed
    in_memory = available_memory() // (2 * stride) - needed
    # The reserved slots count towards these two limits even if they are never used.
    mappable = min(largest_file(), free_address_space() // 2) // stride
    leasable = min(LEASABLE_SLOTS, in_memory, mappable - RESERVED_SLOTS)
    return RESERVED_SLOTS + leasable if leasable > 0 else needed
