"""Turns observations and actions into the leaves of the space that they are stored as."""

import contextlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from gymnasium import Space

from shmvec.native.leaf import Leaf
from shmvec.recording.storable import Leaves, are_storable_strings, is_registered, is_text
from shmvec.spaces.layout import BatchLayout, adapter_of
from shmvec.spaces.tensors import without_tensors
from shmvec.spaces.tree import Part, SpaceTree

Flatten = Callable[[Any], Leaves]


def flattener(space: Space, name: str, batch: tuple[int, ...], as_given: bool = False) -> Flatten:
    """Returns a function that turns a value of `space` into a list of arrays, one for each leaf.

    Each array has its leaf's dtype, and its leaf's shape after the axes in `batch`. The function
    raises ValueError for a value that does not fit, such as an integer that would wrap around.

    With `as_given`, numbers keep their own dtype. A vector env passes actions on in that way, and
    an episode only replays exactly from the very same numbers.
    """
    tree = SpaceTree(space, name)
    each = [_of_leaf(leaf, batch, as_given) for leaf in tree.leaves]
    if tree.root.children is None:
        return each[0]
    return lambda value: [
        leaf
        for flatten, part in zip(each, tree.flatten(value), strict=True)
        for leaf in flatten(part)
    ]


def _of_leaf(leaf: Part, batch: tuple[int, ...], as_given: bool) -> Flatten:
    if is_registered(leaf.space):
        return _of_registered(leaf, batch)
    if is_text(leaf.space):
        return _of_text(leaf.path, batch)

    @cache
    def conformer(dtype: np.dtype) -> Callable[[Any], np.ndarray]:
        storable = dtype.kind in "biuf" and dtype.itemsize <= 8
        stored = dtype.newbyteorder("=") if storable else leaf.space.dtype
        return Leaf(leaf.path, stored, batch + leaf.space.shape).conform

    conform = conformer(leaf.space.dtype)

    def keeping_dtype(value: Any) -> Leaves:
        if not isinstance(value, np.ndarray):
            with contextlib.suppress(ValueError):  # `conform` explains a ragged value below
                value = np.asarray(without_tensors(value))
        return [conformer(getattr(value, "dtype", leaf.space.dtype))(value)]

    return keeping_dtype if as_given else lambda value: [conform(value)]


def _of_text(path: str, batch: tuple[int, ...]) -> Flatten:
    def flatten(value: Any) -> Leaves:
        array = np.array(value, object)
        if array.shape != batch or not are_storable_strings(array.flat):
            raise ValueError(f"{path} must be one string for each env, without a NUL or surrogate")
        return [array]

    return flatten


def _of_registered(leaf: Part, batch: tuple[int, ...]) -> Flatten:
    adapter: Any = adapter_of(leaf.space)
    stored = flattener(adapter.storage(leaf.space), leaf.path, ())

    def one(value: Any) -> Leaves:
        return [array.copy() for array in stored(adapter.encode(leaf.space, value))]

    if not batch:
        return one
    split = BatchLayout(leaf.space, batch[0], leaf.path).root.split or iter

    def many(values: Any) -> Leaves:
        if len(rows := [one(value) for value in split(values)]) != batch[0]:
            raise ValueError(f"{leaf.path} has length {len(rows)}, expected {batch[0]}")
        return [np.stack(column) for column in zip(*rows, strict=True)]

    return many
