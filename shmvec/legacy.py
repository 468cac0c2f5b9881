"""The shared-memory functions in old Gym's order of arguments, with OrderedDict for Dict."""

import multiprocessing
from collections import OrderedDict
from typing import Any

from gymnasium import Space, spaces

from shmvec.spaces import arrays

__all__ = ["create_shared_memory", "read_from_shared_memory", "write_to_shared_memory"]


def create_shared_memory(space: Space, n: int = 1, ctx: Any = multiprocessing) -> Any:
    """Room for `n` values of `space`."""
    return _ordered(space, arrays.create_shared_memory(space, n, ctx))


def read_from_shared_memory(memory: Any, space: Space, n: int = 1) -> Any:
    """The batch as nested views that show later writes."""
    return _ordered(space, arrays.read_from_shared_memory(space, memory, n))


def write_to_shared_memory(index: int, value: Any, memory: Any, space: Space) -> None:
    """Stores `value` in row `index`."""
    arrays.write_to_shared_memory(space, index, value, memory)


def _ordered(space: Space, tree: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return OrderedDict((key, _ordered(part, tree[key])) for key, part in space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return tuple(map(_ordered, space.spaces, tree))
    return tree
