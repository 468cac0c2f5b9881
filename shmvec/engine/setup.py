"""What a front settles on once it has seen the envs' spaces, and the memory that this takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from shmvec.native.slots import LEASABLE_SLOTS, RESERVED_SLOTS
from shmvec.system.limits import free_address_space, largest_file
from shmvec.system.resources import available_memory
from shmvec.system.segment import check_memory


@dataclass
class Setup:
    observations: Space  # of one env, like the actions
    actions: Space
    autoreset: AutoresetMode
    lockstep: bool = False  # one call is pending at a time, it fails as a whole, and gives views
    merge_infos: bool = True  # or a batch has a list of them
    keyless: bool = False  # envs with a Dict of actions get a tuple, in the space's order
    may_not_render: bool = False  # a trainer gives every env a render mode, just in case
    failure_key: str | None = None  # a result whose info has this is FLAGGED
    cut_short: Callable[[Any], Any] | None = None  # a LOST step's observation, from the last one


class Vacancies(NamedTuple):
    """Room for envs that the front builds later, each with any of the engine's factories."""

    envs: int
    names: list[str]  # of the factories, for errors


def count_slots(stride: int, envs: int, backups: bool, viewed: bool) -> int:
    """As many as are of use, and as the limit on file size and half of what is free allow."""
    needed = RESERVED_SLOTS if backups else 1
    check_memory(needed * stride, f"a batch of {envs} observations")
    if not viewed:
        return needed
    in_memory = available_memory() // (2 * stride) - needed
    mappable = min(largest_file(), free_address_space() // 2) // stride  # unused slots count too
    leasable = min(LEASABLE_SLOTS, in_memory, mappable - RESERVED_SLOTS)
    return RESERVED_SLOTS + leasable if leasable > 0 else needed
