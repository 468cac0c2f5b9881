"""The "episodes" layout: one row per episode, the msgpack of RLlib's SingleAgentEpisode state."""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shmvec.recording.pieces import Extent, Notes, Piece, joined, nested
from shmvec.recording.storable import Leaves, by_field, dtype_of, fields_of
from shmvec.spaces.tree import SpaceTree

# Episodes under way wait in memory. One that exceeds _ROW_BYTES is written, and goes on in another
# row. So are the largest ones, when all together exceed _WAITING_BYTES.
_ROW_BYTES = 32 << 20
_WAITING_BYTES = 128 << 20
_PIECE_OVERHEAD = 1024  # the bytes that a piece's Python objects take
# `_items` splices in arrays of this many bytes or more. From this size on, msgpack writes the
# length of a byte string in 32 bits, as `_items` does.
_SPLICED_BYTES = 1 << 16

# The columns beside `item`, which let episodes be listed without being read. They are in the order
# of Extent's fields.
_SUMMARY = pa.schema(
    {"eps_id": pa.string(), "first_step": pa.int64(), "steps": pa.int64(), "return": pa.float64()}
    | dict.fromkeys(("terminated", "truncated", "unfinished"), pa.bool_())
)
_ABSENT = dict.fromkeys(
    ("agent_id", "module_id", "multi_agent_episode_id", "_observation_space", "_action_space")
) | dict.fromkeys(("_start_time", "_last_step_time"))


class EpisodesLayout:
    ROWS_PER_FILE = 1000
    WRITES_EACH_STEP = False

    def __init__(self, observations: SpaceTree, actions: SpaceTree, version: int) -> None:
        self._version = version
        self._observations = observations
        self._actions = actions
        self._waiting: dict[str, list[Piece]] = defaultdict(list)
        self._nbytes: Counter[str] = Counter()

    def gather(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Collects each episode's pieces, and yields them joined when their row is due."""
        for piece in pieces:
            name = piece.episode_id
            self._waiting[name].append(piece)
            if not piece.done:
                self._nbytes[name] += piece.nbytes + _PIECE_OVERHEAD
            if piece.done or self._nbytes[name] > _ROW_BYTES:
                yield self._take(name)
        excess = self._nbytes.total() - _WAITING_BYTES
        for name, nbytes in self._nbytes.most_common() if excess > 0 else ():
            yield self._take(name)
            if (excess := excess - nbytes) <= 0:
                break

    def _take(self, name: str) -> Piece:
        del self._nbytes[name]
        return joined(self._waiting.pop(name))

    def rows_of(self, piece: Piece) -> int:
        return 1

    def encode(self, pieces: list[Piece]) -> pa.Table:
        rows = [(p.episode_id, p.first_step, len(p), p.rewards.sum(), *_flags(p)) for p in pieces]
        summary = pa.table(list(map(list, zip(*rows, strict=True))), schema=_SUMMARY)
        return summary.add_column(0, "item", _items(map(self._state, pieces)))

    def _state(self, piece: Piece) -> dict[str, Any]:
        def buffer(data: Any, finalized: bool = True) -> dict[str, Any]:
            return {"data": data, "lookback": 0, "finalized": finalized, "space": None}

        extras = nested(piece.notes, "extras")
        infos = [(key[1:], _packed(v)) for key, v in piece.notes.items() if key[0] == "infos"]
        marks = {"unfinished": piece.unfinished, "continued": not piece.done}
        return _ABSENT | {
            # RLlib drops a row whose id it has already.
            "id_": piece.episode_id + (f"+{piece.first_step}" if piece.first_step else ""),
            "observations": buffer(
                self._observations.nest([*map(_packed, piece.observations)], by_field)
            ),
            "actions": buffer(self._actions.nest([*map(_packed, piece.actions)], by_field)),
            "rewards": buffer(_packed(piece.rewards)),
            "infos": buffer([{}] * (len(piece) + 1), finalized=False),
            "extra_model_outputs": {k: buffer(_packed(v)) for k, v in extras.items()} or None,
            "is_terminated": piece.terminated,
            # RLlib refuses a row that is neither terminated nor truncated.
            "is_truncated": piece.truncated or not piece.done,
            "t_started": 0,
            "t": len(piece),
            "custom_data": marks | {"infos": infos} if infos else marks,
        }

    def survey(self, parquet: pq.ParquetFile) -> Iterator[list[Extent]]:
        """The extents of each row group."""
        for group in range(parquet.num_row_groups):
            if self._version == 1:
                items = parquet.read_row_group(group, ["item"], use_threads=False)["item"]
                rows: Iterable[Any] = map(_summary_in_format_1, items)
            else:
                table = parquet.read_row_group(group, _SUMMARY.names, use_threads=False)
                rows = zip(*(table[name].to_pylist() for name in _SUMMARY.names), strict=True)
            yield [Extent(name, slice(i, i + 1), *more) for i, (name, *more) in enumerate(rows)]

    def decode(self, table: pa.Table, extents: list[Extent]) -> Iterator[Piece]:
        """Yields the piece of each extent. Its arrays may be read-only.

        The piece's flags, such as `terminated`, are not set: take them from the extent.
        """
        for extent in extents:
            state, steps = (
                msgpack.unpackb(table["item"][extent.rows.start].as_buffer()),
                extent.steps,
            )
            extras, infos = (
                state["extra_model_outputs"] or {},
                state["custom_data"].get("infos", ()),
            )
            notes: Notes = {("extras", name): _unpacked(v["data"]) for name, v in extras.items()}
            notes |= {("infos", *key): _unpacked(packed) for key, packed in infos}
            observations = self._leaves(self._observations, state["observations"], steps + 1)
            yield Piece(
                extent.episode_id,
                extent.first_step or 0,
                [
                    values.astype(dtype_of(leaf.space), casting="safe", copy=False)
                    for leaf, values in zip(self._observations.leaves, observations, strict=True)
                ],
                self._leaves(self._actions, state["actions"], steps),
                _unpacked(state["rewards"]["data"]).reshape(steps),
                notes,
            )

    def _leaves(self, tree: SpaceTree, buffer: dict[str, Any], length: int) -> Leaves:
        if self._version >= 3:
            packed = fields_of(tree, buffer["data"], self._version, operator.getitem)
        else:
            # Older formats store a Tuple as a list, which RLlib takes for a list of time steps.
            packed = tree.flatten(buffer["data"])
        return [
            _unpacked(each).reshape(length, *(leaf.space.shape or ()))
            for leaf, each in zip(tree.leaves, packed, strict=True)
        ]


def _items(states: Iterable[dict[str, Any]]) -> pa.Array:
    """The column `item`: each state as msgpack.

    Large arrays bypass the packer, and are spliced into its output. Otherwise the packer's buffer
    would grow into new pages for each row.
    """
    splices: list[tuple[int, np.ndarray]] = []

    def splice(array: np.ndarray) -> None:
        # The packer writes the None that this returns as one byte, which the array later replaces.
        splices.append((len(packer.getbuffer()), array))

    packer = msgpack.Packer(autoreset=False, default=splice)
    parts: list[Any] = []
    ends = [0]
    for state in states:
        packer.pack(state)
        packed, start, first = packer.bytes(), 0, len(parts)
        for at, array in splices:
            parts += packed[start:at], b"\xc6" + len(array).to_bytes(4, "big"), array
            start = at + 1
        parts.append(packed[start:])
        ends.append(ends[-1] + sum(map(len, parts[first:])))
        packer.reset()
        splices.clear()
    with pa.FixedSizeBufferWriter(data := pa.allocate_buffer(ends[-1])) as sink:
        sink.writelines(parts)
    offsets = pa.array(ends, pa.int32()).buffers()[1]
    return pa.Array.from_buffers(pa.binary(), len(ends) - 1, [None, offsets, data])


def _flags(piece: Piece) -> tuple[bool, bool, bool]:
    return piece.terminated, piece.truncated, piece.unfinished


def _summary_in_format_1(item: pa.BinaryScalar) -> tuple[Any, ...]:
    state = msgpack.unpackb(item.as_buffer())
    marks, reward = state["custom_data"], _unpacked(state["rewards"]["data"]).sum()
    truncated = state["is_truncated"] and not marks["continued"]
    flags = state["is_terminated"], truncated, marks["unfinished"]
    return state["id_"], None, state["t"], float(reward), *flags


def _packed(array: np.ndarray) -> dict[bytes, Any]:
    """The array in msgpack-numpy's form.

    msgpack-numpy would pickle an array of objects, so text becomes an array of strings.
    """
    array = np.ascontiguousarray(array.astype(str) if array.dtype == object else array)
    data = array.reshape(-1).view(np.uint8)
    return {
        b"nd": True,
        b"type": array.dtype.str,
        b"kind": b"",
        b"shape": array.shape,
        b"data": data if data.nbytes >= _SPLICED_BYTES else data.data,
    }


def _unpacked(packed: dict[bytes, Any]) -> np.ndarray:
    # frombuffer refuses objects, so nothing in a file can run code.
    array = np.frombuffer(packed[b"data"], packed[b"type"]).reshape(packed[b"shape"])
    return array.astype(object) if array.dtype.kind == "U" else array
