"""The "steps" layout: one row per transition, in RLlib's columns."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shmvec.recording.pieces import Extent, Key, Notes, Piece, blank_like, nested
from shmvec.recording.storable import Leaves, by_field, dtype_of, fields_of
from shmvec.spaces.tree import SpaceTree

COLUMNS = ("obs", "new_obs", "actions", "rewards", "terminateds", "truncateds", "eps_id")
# The column names that an extra cannot have. RLlib takes any other column for an extra model
# output.
RESERVED = {*COLUMNS, "infos", "item", "t", "type", "dones"}
RESERVED |= {"agent_id", "agent_index", "module_id", "unroll_id"}

# Keys in a file's footer. They describe the episodes that have rows in that file.
UNFINISHED_KEY = b"shmvec.unfinished"  # the ids of the episodes that end there, unfinished
CONTINUED_KEY = b"shmvec.continued"  # by episode id, how many steps earlier files have


class StepsLayout:
    ROWS_PER_FILE = 100_000
    WRITES_EACH_STEP = True

    def __init__(self, observations: SpaceTree, actions: SpaceTree, version: int) -> None:
        self._version = version
        self._observations = observations
        self._actions = actions
        self._known: Notes = {}  # an empty array for each key so far, with its dtype and shape

    def gather(self, pieces: Iterable[Piece]) -> Iterable[Piece]:
        """The pieces that are to be written now. This layout holds none back."""
        return pieces

    def rows_of(self, piece: Piece) -> int:
        return len(piece)

    def encode(self, pieces: list[Piece]) -> pa.Table:
        lengths = [len(piece) for piece in pieces]
        ends = np.cumsum(lengths) - 1

        def column(tree: SpaceTree, parts: list[Leaves], rows: slice = slice(None)) -> pa.Array:
            leaves = [np.concatenate([a[rows] for a in leaf]) for leaf in zip(*parts, strict=True)]
            if tree.root.children is not None:  # RLlib reads nested lists as arrays of objects
                flat = [leaf.reshape(len(leaf), -1) if leaf.ndim > 2 else leaf for leaf in leaves]
                return _struct(tree.nest([*map(_nested_lists, flat)], by_field))
            (leaf,) = leaves
            return _to_arrow(leaf.view(np.uint8) if leaf.dtype == bool and leaf.ndim > 2 else leaf)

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
        return pa.table(dict(zip(COLUMNS, columns, strict=True)) | self._note_columns(pieces))

    def _note_columns(self, pieces: list[Piece]) -> dict[str, pa.Array]:
        for piece in pieces:
            for key in sorted(piece.notes.keys() - self._known.keys()):
                self._known[key] = blank_like(piece.notes[key], 0)
        notes = {
            key: np.concatenate(
                [p.notes[key] if key in p.notes else blank_like(known, len(p)) for p in pieces]
            )
            for key, known in self._known.items()
        }
        columns = {name: _to_arrow(values) for name, values in nested(notes, "extras").items()}
        infos = nested({k: _nested_lists(v) for k, v in notes.items() if k[0] == "infos"}, "infos")
        return columns | {"infos": _struct(infos)} if infos else columns

    def survey(self, parquet: pq.ParquetFile) -> Iterator[list[Extent]]:
        """The extents of each row group."""
        unfinished = set(_footer(parquet, UNFINISHED_KEY))
        before = Counter(_footer(parquet, CONTINUED_KEY) if self._version > 1 else {})
        for group in range(parquet.num_row_groups):
            table = parquet.read_row_group(group, COLUMNS[3:], use_threads=False)
            ids, extents = table["eps_id"].cast(pa.string()), []
            if not len(table):
                yield []
                continue
            stops = np.append(np.flatnonzero(pc.not_equal(ids[1:], ids[:-1])) + 1, len(ids))
            starts = np.append(0, stops[:-1])
            rewards = np.add.reduceat(table["rewards"].to_numpy(), starts).tolist()
            last = (table[name].take(stops - 1).to_pylist() for name in COLUMNS[4:])
            for start, stop, reward, terminated, truncated, name in zip(
                starts.tolist(), stops.tolist(), rewards, *last, strict=True
            ):
                first_step = before[name] if self._version > 1 else None
                flags = terminated, truncated, truncated and name in unfinished
                extents.append(
                    Extent(name, slice(start, stop), first_step, stop - start, reward, *flags)
                )
                before[name] += stop - start
            yield extents

    def decode(self, table: pa.Table, extents: list[Extent]) -> Iterator[Piece]:
        """Yields the piece of each extent. Its arrays may be read-only.

        The piece's flags, such as `terminated`, are not set: take them from the extent.
        """
        before = self._observations_in(table["obs"])
        after = self._observations_in(table["new_obs"])
        actions, rewards = (
            self._leaves(self._actions, table["actions"]),
            table["rewards"].to_numpy(),
        )
        notes: Notes = {}
        for name in table.column_names:
            if name == "infos" or name not in RESERVED:
                key = (name,) if name == "infos" else ("extras", name)
                notes.update(_notes(key, table[name].combine_chunks()))
        for name, rows, first_step, *_ in extents:
            pairs = zip(before, after, strict=True)
            yield Piece(
                name,
                first_step or 0,
                [np.concatenate([old[rows][:1], new[rows]]) for old, new in pairs],
                [leaf[rows] for leaf in actions],
                rewards[rows],
                {key: values[rows] for key, values in notes.items()},
            )

    def _observations_in(self, column: pa.ChunkedArray) -> Leaves:
        leaves = self._leaves(self._observations, column)
        for leaf, values in zip(self._observations.leaves, leaves, strict=True):
            if values.dtype != dtype_of(leaf.space):
                raise ValueError(f"a column of {values.dtype} does not fit {leaf.space}")
        return leaves

    def _leaves(self, tree: SpaceTree, column: pa.ChunkedArray) -> Leaves:
        leaves = []
        arrays = fields_of(tree, column.combine_chunks(), self._version, pa.StructArray.field)
        for leaf, array in zip(tree.leaves, arrays, strict=True):
            values = _from_arrow(array).reshape(len(column), *(leaf.space.shape or ()))
            was_bool = leaf.space.dtype == bool and values.dtype == np.uint8
            leaves.append(values.astype(bool) if was_bool else values)
        return leaves


def _footer(parquet: pq.ParquetFile, key: bytes) -> Any:
    if key not in (footer := parquet.metadata.metadata):
        raise ValueError(
            f"it lacks the metadata key {key.decode()}, which tells whole episodes from others. "
            "Rewriting a file with pyarrow drops that: read the original"
        )
    return json.loads(footer[key])


def _to_arrow(leaf: np.ndarray) -> pa.Array:
    """A column for `leaf`, which is an Arrow tensor if each row has several axes.

    RLlib takes the shape from a tensor. That does not work inside a struct, or for bools.
    """
    if leaf.ndim <= 2 or leaf.dtype == bool:
        return _nested_lists(leaf)
    storage = _nested_lists(leaf.reshape(-1, math.prod(leaf.shape[1:])))
    kind = pa.fixed_shape_tensor(storage.type.value_type, leaf.shape[1:])
    return pa.ExtensionArray.from_storage(kind, storage)


def _struct(children: dict[Any, Any]) -> pa.Array:
    arrays = [_struct(each) if isinstance(each, dict) else each for each in children.values()]
    return pa.StructArray.from_arrays(arrays, list(map(str, children)))


def _nested_lists(leaf: np.ndarray) -> pa.Array:
    array = pa.array(leaf.ravel(), pa.string() if leaf.dtype == object else None)
    for length in reversed(leaf.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, length)
    return array


def _from_arrow(array: pa.Array) -> np.ndarray:
    shape = [len(array), *getattr(array.type, "shape", ())]
    if len(shape) > 1:
        array = array.storage.flatten()
    while pa.types.is_fixed_size_list(array.type):
        shape.append(array.type.list_size)
        array = array.flatten()
    if array.null_count or pa.types.is_nested(array.type):
        raise ValueError(f"a column of {array.type} has nulls or no fixed shape")
    return array.to_numpy(zero_copy_only=False).reshape(shape)


def _notes(key: Key, array: pa.Array) -> Iterator[tuple[Key, np.ndarray]]:
    if pa.types.is_struct(array.type):
        for field, inner in zip(array.type, array.flatten(), strict=True):
            yield from _notes((*key, field.name), inner)
    else:
        yield key, _from_arrow(array)
