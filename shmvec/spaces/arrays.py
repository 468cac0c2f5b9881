"""Gymnasium's three shared-memory functions, on its containers: nested multiprocessing Arrays."""

import ctypes
import functools
import math
import multiprocessing
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import utils as gymnasium_utils

from shmvec.native.leaf import Leaf
from shmvec.spaces.layout import ARRAY_SPACES, check_limits, parts_of
from shmvec.system.limits import naming_limits
from shmvec.system.segment import check_memory, reserve_standard_streams

_KNOWN = (*ARRAY_SPACES, spaces.Dict, spaces.Tuple, spaces.OneOf, spaces.Text)


def create_shared_memory(space: Space, n: int = 1, ctx: Any = multiprocessing) -> Any:
    """Room for `n` values of `space`."""
    check_memory(n * sum(_row_sizes(space, "value", 0, [0])), "the shared memory")
    reserve_standard_streams()
    with naming_limits("create shared memory"):
        return _create(space, n, ctx)


def read_from_shared_memory(space: Space, shared_memory: Any, n: int = 1) -> Any:
    """The batch as nested views that show later writes. Text and OneOf are decoded now."""
    kind = _kind(space, gymnasium_utils.read_from_shared_memory)
    if kind is spaces.Dict:
        return {k: read_from_shared_memory(s, shared_memory[k], n) for k, s in parts_of(space)}
    if kind is spaces.Tuple:
        return tuple(read_from_shared_memory(s, shared_memory[i], n) for i, s in parts_of(space))
    if kind in ARRAY_SPACES:
        return np.frombuffer(shared_memory.get_obj(), space.dtype).reshape(n, *_shape(space))
    if kind is spaces.OneOf:
        choices = np.frombuffer(shared_memory[0].get_obj(), np.int64)
        batches = [read_from_shared_memory(s, shared_memory[i + 1], n) for i, s in parts_of(space)]
        parts = [s for _, s in parts_of(space)]
        return tuple((c, _row(parts[c], batches[c], row)) for row, c in enumerate(choices))
    return gymnasium_utils.read_from_shared_memory(space, shared_memory, n)


def write_to_shared_memory(space: Space, index: int, value: Any, shared_memory: Any) -> None:
    """Stores `value` in row `index`. If it does not fit the space, nothing is written."""
    writes: list[Callable[[], None]] = []
    _stage(space, operator.index(index), value, shared_memory, "value", writes)
    for write in writes:
        write()


def _kind(space: Any, function: Any) -> type | None:
    """The built-in space that Gymnasium's `function` treats `space` as, if any."""
    space_type: Any = type(space)
    return _kind_of(space_type, function.dispatch(space_type))


@functools.lru_cache(maxsize=256)
def _kind_of(space_type: type, implementation: Callable[..., Any]) -> type | None:
    if not implementation.__module__.startswith("gymnasium."):
        return None
    return next((kind for kind in _KNOWN if issubclass(space_type, kind)), None)


def _shape(space: Any) -> tuple[int, ...]:
    return tuple(space.shape)


def _row_sizes(space: Any, path: str, depth: int, nodes: list[int]) -> Iterator[int]:
    nodes[0] += 1
    check_limits(path, depth, nodes[0])
    if isinstance(space, ARRAY_SPACES):
        yield np.dtype(space.dtype).itemsize * math.prod(_shape(space))
    elif isinstance(space, spaces.Text):
        yield 4 * space.max_length
    elif isinstance(space, spaces.Dict | spaces.Tuple | spaces.OneOf):
        for key, part in parts_of(space):
            yield from _row_sizes(part, f"{path}[{key!r}]", depth + 1, nodes)


def _create(space: Any, n: int, ctx: Any) -> Any:
    kind = _kind(space, gymnasium_utils.create_shared_memory)
    if kind is spaces.Dict:
        return {key: _create(part, n, ctx) for key, part in parts_of(space)}
    if kind is spaces.Tuple:
        return tuple(_create(part, n, ctx) for part in space.spaces)
    if kind is spaces.OneOf:
        return ctx.Array(np.dtype(np.int64).char, n), *(_create(s, n, ctx) for s in space.spaces)
    if kind in ARRAY_SPACES and space.dtype.char not in "?bBhHiIlLqQfd":
        # multiprocessing has no Array of float16. Gymnasium stores its bytes like this, if its
        # version and Python's let it.
        return ctx.Array(ctypes.c_uint8, n * space.dtype.itemsize * math.prod(space.shape))
    return gymnasium_utils.create_shared_memory(space, n, ctx)


def _row(space: Space, batch: Any, row: int) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _row(part, batch[key], row) for key, part in parts_of(space)}
    if isinstance(space, spaces.Tuple):
        return tuple(_row(part, batch[i], row) for i, part in parts_of(space))
    return batch[row]


_leaf = functools.lru_cache(maxsize=4096)(Leaf)


def _stage(space: Any, index: int, value: Any, memory: Any, path: str, writes: list[Any]) -> None:
    kind = _kind(space, gymnasium_utils.write_to_shared_memory)
    if kind in ARRAY_SPACES:
        writes.append(
            _leaf(path, space.dtype, space.shape).prepare_write(memory.get_obj(), index, value)
        )
    elif kind is spaces.Dict:
        for key, part in parts_of(space):
            if not isinstance(value, Mapping) or key not in value:
                raise ValueError(f"{path}[{key!r}] is missing")
            _stage(part, index, value[key], memory[key], f"{path}[{key!r}]", writes)
    elif kind is spaces.Tuple:
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space):
            raise ValueError(f"{path} must be a tuple of {len(space)} items")
        for i, part in parts_of(space):
            _stage(part, index, value[i], memory[i], f"{path}[{i}]", writes)
    elif kind is spaces.OneOf:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise ValueError(f"{path} must be (index, value)")
        writes.append(_leaf(path, np.int64, ()).prepare_write(memory[0].get_obj(), index, value[0]))
        choice = int(value[0])
        if not 0 <= choice < len(space):
            raise ValueError(f"{path} chooses space {choice} of {len(space)}")
        _stage(space[choice], index, value[1], memory[choice + 1], f"{path}[{choice}]", writes)
    elif kind is spaces.Text:
        length, characters = space.max_length, space.character_set
        if not isinstance(value, str) or len(value) > length or not characters.issuperset(value):
            raise ValueError(f"{path} must be a string of up to {length} of the space's characters")
        codes = [*map(space.character_index, value)] + [len(characters)] * (length - len(value))
        writes.append(
            _leaf(path, np.int32, (length,)).prepare_write(memory.get_obj(), index, codes)
        )
    else:
        write = gymnasium_utils.write_to_shared_memory
        writes.append(functools.partial(write, space, index, value, memory))
