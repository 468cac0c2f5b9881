"""The shared-memory functions in old Gym's order of arguments, with OrderedDict for Dict."""

import multiprocessing
from collections import OrderedDict
from typing import Any

from gymnasium import Space, spaces

from shmvec.spaces import arrays
from shmvec.spaces.tree import Part, SpaceTree, contain

__all__ = ["create_shared_memory", "read_from_shared_memory", "write_to_shared_memory"]


def create_shared_memory(space: Space, n: int = 1, ctx: Any = multiprocessing) -> Any:
    """Makes room for `n` values of `space`, as nested Arrays of the context `ctx`."""
    return _ordered(space, arrays.create_shared_memory(space, n, ctx))


def read_from_shared_memory(memory: Any, space: Space, n: int = 1) -> Any:
    """Returns the `n` values of `space` in `memory`, as nested views that show later writes."""
    return _ordered(space, arrays.read_from_shared_memory(space, memory, n))


def write_to_shared_memory(index: int, value: Any, memory: Any, space: Space) -> None:
    """Stores one `value` of `space` in row `index` of `memory`, or raises ValueError."""
    arrays.write_to_shared_memory(space, index, value, memory)


def _ordered(space: Space, nested: Any) -> Any:
    tree = SpaceTree(space, "value")
    return tree.nest(tree.flatten(nested), _contain_in_order)


def _contain_in_order(part: Part, children: dict[Any, Any]) -> Any:
    return OrderedDict(children) if isinstance(part.space, spaces.Dict) else contain(part, children)
