"""The "steps" layout: one row per transition, in RLlib's columns."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shmvec.recording.pieces import Piece
from shmvec.recording.storable import Leaves, dtype_of
from shmvec.spaces.tree import SpaceTree

COLUMNS = ("obs", "new_obs", "actions", "rewards", "terminateds", "truncateds", "eps_id")


class StepsLayout:
    ROWS_PER_FILE = 100_000

    def __init__(self, observations: SpaceTree, actions: SpaceTree) -> None:
        self._observations = observations
        self._actions = actions

    def encode(
        self, pieces: list[Piece], *, final: bool
    ) -> Iterator[tuple[pa.Table, dict[int, str]]]:
        """Tables, each with the ids of the unfinished episodes that end in it, by row."""
        if not pieces:
            return
        lengths = [len(piece) for piece in pieces]
        ends = np.cumsum(lengths) - 1

        def column(tree: SpaceTree, parts: list[Leaves], rows: slice = slice(None)) -> pa.Array:
            leaves = [np.concatenate([a[rows] for a in leaf]) for leaf in zip(*parts, strict=True)]
            return _to_arrow(tree, leaves)

        def flags(at_ends: list[bool]) -> np.ndarray:
            spread = np.zeros(ends[-1] + 1, bool)
            spread[ends] = at_ends
            return spread

        observations = [piece.observations for piece in pieces]
        ids = pa.array([piece.episode_id for piece in pieces])
        columns = [
            column(self._observations, observations, slice(None, -1)),
            column(self._observations, observations, slice(1, None)),
            column(self._actions, [piece.actions for piece in pieces]),
            np.concatenate([piece.rewards for piece in pieces]),
            flags([piece.terminated for piece in pieces]),
            flags([piece.truncated for piece in pieces]),
            ids.take(np.repeat(np.arange(len(pieces)), lengths)),
        ]
        unfinished = {
            int(e): p.episode_id for e, p in zip(ends, pieces, strict=True) if p.unfinished
        }
        yield pa.table(columns, COLUMNS), unfinished

    def decode(self, table: pa.Table) -> Iterator[Piece]:
        before = _from_arrow(self._observations, table["obs"])
        after = _from_arrow(self._observations, table["new_obs"])
        actions = _from_arrow(self._actions, table["actions"])
        rewards, terminated, truncated, ids = (table[name].to_numpy() for name in COLUMNS[3:])
        for start, stop in pairwise([0, *np.flatnonzero(ids[1:] != ids[:-1]) + 1, len(ids)]):
            pairs = zip(before, after, strict=True)
            yield Piece(
                ids[start],
                [np.concatenate([old[start : start + 1], new[start:stop]]) for old, new in pairs],
                [leaf[start:stop].copy() for leaf in actions],
                rewards[start:stop].copy(),
                bool(terminated[stop - 1]),
                bool(truncated[stop - 1]),
            )


def _to_arrow(tree: SpaceTree, leaves: Leaves) -> pa.Array:
    if tree.root.children is None and leaves[0].ndim > 2:
        # RLlib gets the shape from a tensor, but only outside a struct.
        shape = leaves[0].shape[1:]
        storage = _nested_lists(leaves[0].reshape(-1, math.prod(shape)))
        kind = pa.fixed_shape_tensor(storage.type.value_type, shape)
        return pa.ExtensionArray.from_storage(kind, storage)
    return tree.nest([_nested_lists(leaf) for leaf in leaves], _struct)


def _struct(part: Any, children: dict[Any, pa.Array]) -> pa.Array:
    return pa.StructArray.from_arrays(list(children.values()), list(map(str, children)))


def _nested_lists(leaf: np.ndarray) -> pa.Array:
    array = pa.array(leaf.ravel(), pa.string() if leaf.dtype == object else None)
    for length in reversed(leaf.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, length)
    return array


def _from_arrow(tree: SpaceTree, column: pa.ChunkedArray) -> Leaves:
    leaves = []
    arrays = tree.flatten(column.combine_chunks(), lambda struct, key: struct.field(str(key)))
    for leaf, array in zip(tree.leaves, arrays, strict=True):
        space = leaf.space
        array = getattr(array, "storage", array)
        while pa.types.is_fixed_size_list(array.type):
            array = array.flatten()
        values = array.to_numpy(zero_copy_only=False)
        if array.null_count or values.dtype != dtype_of(space):
            raise ValueError(f"a column of {array.type} does not fit {space}")
        leaves.append(values.reshape(len(column), *(space.shape or ())))
    return leaves
