"""The "episodes" layout: one row per episode, the msgpack of RLlib's SingleAgentEpisode state."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa

from shmvec.recording.pieces import Piece, joined
from shmvec.recording.storable import Leaves, dtype_of
from shmvec.spaces.tree import SpaceTree

# Parquet cannot hold a value of 2 GiB, so a longer episode goes on in another row.
_ROW_BYTES = 1 << 30
_TABLE_BYTES = 16 << 20


class EpisodesLayout:
    ROWS_PER_FILE = 1000

    def __init__(self, observations: SpaceTree, actions: SpaceTree) -> None:
        self._observations = observations
        self._actions = actions
        self._open: dict[str, list[Piece]] = defaultdict(list)
        self._nbytes: Counter[str] = Counter()

    def encode(
        self, pieces: list[Piece], *, final: bool
    ) -> Iterator[tuple[pa.Table, dict[int, str]]]:
        items: list[bytes] = []
        size = 0
        for episode in self._whole(pieces, final):
            items.append(msgpack.packb(self._state(episode)))
            if (size := size + len(items[-1])) > _TABLE_BYTES:
                yield pa.table({"item": pa.array(items, pa.binary())}), {}
                items, size = [], 0
        if items:
            yield pa.table({"item": pa.array(items, pa.binary())}), {}

    def _whole(self, pieces: list[Piece], final: bool) -> Iterator[Piece]:
        for piece in pieces:
            name = piece.episode_id
            self._open[name].append(piece)
            self._nbytes[name] += piece.nbytes
            if piece.done or self._nbytes[name] > _ROW_BYTES:
                del self._nbytes[name]
                yield joined(self._open.pop(name))
        while final and self._open:
            yield joined(self._open.popitem()[1]).cut_short()

    def _state(self, episode: Piece) -> dict[str, Any]:
        def buffer(data: Any, finalized: bool = True) -> dict[str, Any]:
            return {"data": data, "lookback": 0, "finalized": finalized, "space": None}

        absent = "agent_id module_id multi_agent_episode_id extra_model_outputs"
        absent += " _observation_space _action_space _start_time _last_step_time"
        return dict.fromkeys(absent.split()) | {
            "id_": episode.episode_id,
            "observations": buffer(self._observations.nest([*map(_packed, episode.observations)])),
            "actions": buffer(self._actions.nest([*map(_packed, episode.actions)])),
            "rewards": buffer(_packed(episode.rewards)),
            "infos": buffer([{}] * (len(episode) + 1), finalized=False),
            "is_terminated": episode.terminated,
            "is_truncated": episode.truncated or not episode.done,  # or RLlib would refuse it
            "t_started": 0,
            "t": len(episode),
            "custom_data": {"unfinished": episode.unfinished, "continued": not episode.done},
        }

    def decode(self, table: pa.Table) -> Iterator[Piece]:
        for item in table["item"]:
            state = msgpack.unpackb(item.as_buffer())
            steps, marks = state["t"], state["custom_data"]
            yield Piece(
                state["id_"],
                _unpacked_leaves(self._observations, state["observations"]["data"], steps + 1),
                _unpacked_leaves(self._actions, state["actions"]["data"], steps),
                _unpacked(state["rewards"]["data"]).reshape(steps),
                state["is_terminated"],
                state["is_truncated"] and not marks["continued"],
                marks["unfinished"],
            )


def _packed(array: np.ndarray) -> dict[bytes, Any]:
    """In msgpack-numpy's form. That would pickle objects, so text becomes a string array."""
    array = np.ascontiguousarray(array.astype(str) if array.dtype == object else array)
    data = array.reshape(-1).view(np.uint8).data
    return {
        b"nd": True,
        b"type": array.dtype.str,
        b"kind": b"",
        b"shape": array.shape,
        b"data": data,
    }


def _unpacked(packed: dict[bytes, Any]) -> np.ndarray:
    # frombuffer refuses objects, so nothing in a file can run code.
    return np.frombuffer(packed[b"data"], packed[b"type"]).reshape(packed[b"shape"]).copy()


def _unpacked_leaves(tree: SpaceTree, data: Any, length: int) -> Leaves:
    return [
        array.reshape(length, *(leaf.space.shape or ())).astype(
            dtype_of(leaf.space), casting="safe", copy=False
        )
        for leaf, array in zip(tree.leaves, map(_unpacked, tree.flatten(data)), strict=True)
    ]
