"""Gymnasium's three shared-memory functions, on its containers: nested multiprocessing Arrays."""

import ctypes
import functools
import math
import multiprocessing
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import utils as gymnasium_utils

from shmvec.native.leaf import Leaf
from shmvec.spaces.tree import ARRAY_SPACES, Part, SpaceTree, contain, subspaces
from shmvec.system.limits import naming_limits
from shmvec.system.segment import check_memory
from shmvec.system.streams import reserve_standard_streams

_CONTAINERS = (spaces.Dict, spaces.Tuple, spaces.OneOf)


def create_shared_memory(space: Space, n: int = 1, ctx: Any = multiprocessing) -> Any:
    """Makes room for `n` values of `space`, as Arrays of the multiprocessing context `ctx`.

    The Arrays are nested as the space is. Raises `MemoryError` if they would not fit.

    This and the next two functions have Gymnasium's signatures and containers, and mix with its
    own. A space that you registered with Gymnasium's goes to your function. They walk the space on
    each call, so `SharedBuffer` is much faster.
    """
    create = gymnasium_utils.create_shared_memory

    def visit(part: Part, children: dict[Any, Any]) -> Any:
        space, kind = part.space, _kind(part.space, create)
        if kind is spaces.OneOf:
            return ctx.Array(np.dtype(np.int64).char, n), *children.values()
        if kind in _CONTAINERS:
            return contain(part, children)
        if kind in ARRAY_SPACES and space.dtype.char not in "?bBhHiIlLqQfd":
            # multiprocessing has no Array of float16. Gymnasium stores its bytes like this, if its
            # version and Python's let it.
            return ctx.Array(ctypes.c_uint8, n * _row_nbytes(space))
        return create(space, n, ctx)

    tree = _tree(space, create)
    check_memory(n * sum(_row_nbytes(leaf.space) for leaf in tree.leaves), "the shared memory")
    with naming_limits("create shared memory"):
        reserve_standard_streams()
        return tree.fold(visit)


def read_from_shared_memory(space: Space, shared_memory: Any, n: int = 1) -> Any:
    """Returns the `n` values in `shared_memory`, as a batch of nested views that show later writes.

    Text and OneOf are no views: they are decoded at the call.
    """
    read = gymnasium_utils.read_from_shared_memory

    def visit(part: Part, children: dict[Any, Any]) -> Any:
        space, kind, memory = part.space, _kind(part.space, read), memories[part]
        if kind is spaces.OneOf:
            trees = [SpaceTree(option, part.path) for option in space.spaces]
            choices = np.frombuffer(memory[0].get_obj(), np.int64)
            return tuple((c, _row(trees[c], children[c], row)) for row, c in enumerate(choices))
        if kind in _CONTAINERS:
            return contain(part, children)
        if kind in ARRAY_SPACES:
            return np.frombuffer(memory.get_obj(), space.dtype).reshape(n, *space.shape)
        return read(space, memory, n)

    tree = _tree(space, read)
    memories = _memories(tree, shared_memory)
    return tree.fold(visit)


def write_to_shared_memory(space: Space, index: int, value: Any, shared_memory: Any) -> None:
    """Stores one `value` of `space` in row `index` of `shared_memory`.

    Raises ValueError for a value that does not fit the space, and IndexError for a row that does
    not exist. Nothing is written then.
    """
    write, index = gymnasium_utils.write_to_shared_memory, operator.index(index)
    tree = _tree(space, write)
    values, writes = {tree.root: value}, []
    for part, memory in _memories(tree, shared_memory).items():
        if part not in values:  # a OneOf has chosen another
            continue
        space, path, value, kind = part.space, part.path, values[part], _kind(part.space, write)
        if kind in _CONTAINERS:
            values |= _taken_apart(part, value)
        if kind is spaces.OneOf:
            writes.append(_prepared(path, np.int64, (), memory[0], index, value[0]))
        elif kind is spaces.Text:
            codes = _text_codes(part, value)
            writes.append(_prepared(path, np.int32, (len(codes),), memory, index, codes))
        elif kind in ARRAY_SPACES:
            writes.append(_prepared(path, space.dtype, space.shape, memory, index, value))
        elif kind is None:
            writes.append(functools.partial(write, space, index, value, memory))
    for commit in writes:
        commit()


def _tree(space: Space, function: Any) -> SpaceTree:
    """Returns the tree of `space`. A space that the user registered with `function` is a leaf."""
    return SpaceTree(
        space,
        "value",
        lambda p: subspaces(p.space) if _kind(p.space, function) in _CONTAINERS else None,
    )


def _kind(space: Any, function: Any) -> type | None:
    """The built-in space that Gymnasium's `function` treats `space` as, if any."""
    space_type: Any = type(space)
    return _kind_of(space_type, function.dispatch(space_type))


@functools.lru_cache(maxsize=256)
def _kind_of(space_type: type, implementation: Callable[..., Any]) -> type | None:
    if not implementation.__module__.startswith("gymnasium."):
        return None
    known = (*ARRAY_SPACES, *_CONTAINERS, spaces.Text)
    return next((kind for kind in known if issubclass(space_type, kind)), None)


def _memories(tree: SpaceTree, whole: Any) -> dict[Part, Any]:
    memories = {tree.root: whole}
    for part in tree:
        choices_first = isinstance(part.space, spaces.OneOf)
        for key, child in (part.children or {}).items():
            memories[child] = memories[part][key + 1 if choices_first else key]
    return {part: memories[part] for part in tree}


def _row_nbytes(space: Any) -> int:
    if isinstance(space, ARRAY_SPACES):
        return np.dtype(space.dtype).itemsize * math.prod(space.shape or ())
    return 4 * space.max_length if isinstance(space, spaces.Text) else 0


def _row(tree: SpaceTree, batch: Any, row: int) -> Any:
    return tree.nest([leaf[row] for leaf in tree.flatten(batch)])


def _taken_apart(part: Part, value: Any) -> dict[Part, Any]:
    children = part.children or {}
    if isinstance(part.space, spaces.OneOf):
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise ValueError(f"{part.path} must be (index, value)")
        if (choice := _leaf(part.path, np.int64, ()).conform(value[0]).item()) not in children:
            raise ValueError(f"{part.path} chooses space {choice} of {len(children)}")
        return {children[choice]: value[1]}
    if isinstance(part.space, spaces.Dict):
        for key, child in children.items():
            if not isinstance(value, Mapping) or key not in value:
                raise ValueError(f"{child.path} is missing")
    elif not isinstance(value, tuple | list | np.ndarray) or len(value) != len(children):
        raise ValueError(f"{part.path} must be a tuple of {len(children)} items")
    return {child: value[key] for key, child in children.items()}


def _text_codes(part: Part, value: Any) -> list[int]:
    length, characters = part.space.max_length, part.space.character_set
    if not isinstance(value, str) or len(value) > length or not characters.issuperset(value):
        raise ValueError(
            f"{part.path} must be a string of up to {length} of the space's characters"
        )
    return [*map(part.space.character_index, value)] + [len(characters)] * (length - len(value))


_leaf = functools.lru_cache(maxsize=4096)(Leaf)


def _prepared(
    path: str, dtype: Any, shape: tuple[int, ...], memory: Any, index: int, value: Any
) -> Callable[[], None]:
    return _leaf(path, dtype, shape).prepare_write(memory.get_obj(), index, value)
