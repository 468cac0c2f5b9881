"""Pieces of episodes: the form in which steps go into the files, and come out of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from shmvec.recording.storable import Leaves

# *Notes* are infos and extras, by keys such as ("extras", "logp") or ("infos", "episode", "r").
# Each info also has a mask, under `mask_key`, which says which steps have that info.
Key = tuple[str, ...]
Notes = dict[Key, np.ndarray]


@dataclass
class Piece:
    """Consecutive steps of one episode. It has one observation more than it has steps."""

    episode_id: str  # "<run>-<env>-<number>"
    first_step: int  # how many of the episode's steps come before it
    observations: Leaves
    actions: Leaves
    rewards: np.ndarray
    notes: Notes = field(default_factory=dict)
    terminated: bool = False
    truncated: bool = False
    unfinished: bool = False  # truncated by a reset, a restart or close(), not by the env

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    @property
    def nbytes(self) -> int:
        arrays = *self.observations, *self.actions, self.rewards, *self.notes.values()
        return sum([array.nbytes for array in arrays])

    def steps(self, start: int, stop: int) -> "Piece":
        """The steps from `start` up to `stop`, as a piece. Flags such as `terminated` are lost."""
        return Piece(
            self.episode_id,
            self.first_step + start,
            [leaf[start : stop + 1] for leaf in self.observations],
            [leaf[start:stop] for leaf in self.actions],
            self.rewards[start:stop],
            {key: values[start:stop] for key, values in self.notes.items()},
        )

    def cut_short(self) -> "Piece":
        return replace(self, truncated=True, unfinished=True)


class Extent(NamedTuple):
    """Where a piece lies in a row group, and what is known of it without reading its arrays."""

    episode_id: str
    rows: slice
    first_step: int | None  # None in format 1, which does not store it
    steps: int
    reward: float
    terminated: bool
    truncated: bool
    unfinished: bool


class Joiner:
    """Joins consecutive pieces into `whole`, a piece of `steps` steps.

    Each piece is copied as it is added, so the pieces need not all be in memory at once.
    """

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._filled = 0

    def add(self, piece: Piece) -> None:
        steps, start = self._steps, self._filled
        stop = self._filled = start + len(piece)
        if start == 0:
            observations = [_room(leaf, steps + 1) for leaf in piece.observations]
            actions = [_room(leaf, steps) for leaf in piece.actions]
            rewards = np.empty(steps)
            self.whole = Piece(piece.episode_id, piece.first_step, observations, actions, rewards)
        whole = self.whole
        for target, leaf in zip(whole.observations, piece.observations, strict=True):
            target[start : stop + 1] = leaf
        for i, leaf in enumerate(piece.actions):
            if leaf.dtype != (dtype := whole.actions[i].dtype):  # the actions have become wider
                whole.actions[i] = _widened(
                    whole.actions[i], start, np.promote_types(dtype, leaf.dtype)
                )
            whole.actions[i][start:stop] = leaf
        whole.rewards[start:stop] = piece.rewards
        for key, values in piece.notes.items():
            if key not in whole.notes:
                whole.notes[key] = blank_like(values, steps)
            whole.notes[key][start:stop] = values
        whole.terminated, whole.truncated = piece.terminated, piece.truncated
        whole.unfinished = piece.unfinished


def joined(pieces: Sequence[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    joiner = Joiner(sum(map(len, pieces)))
    for piece in pieces:
        joiner.add(piece)
    return joiner.whole


def mask_key(key: Key) -> Key:
    return *key[:-1], f"_{key[-1]}"


def blank_like(values: np.ndarray, *lengths: int) -> np.ndarray:
    """What stands for missing rows of `values`: NaN, zero or an empty string."""
    filler = {"f": np.nan, "O": ""}.get(values.dtype.kind, 0)
    return np.full((*lengths, *values.shape[1:]), filler, values.dtype)


def nested(flat: dict[Key, Any], root: str) -> dict[str, Any]:
    """The entries whose keys start with `root`, as nested dicts."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        if key[0] == root:
            inner = tree
            for name in key[1:-1]:
                inner = inner.setdefault(name, {})
            inner[key[-1]] = value
    return tree


def _room(leaf: np.ndarray, length: int) -> np.ndarray:
    return np.empty((length, *leaf.shape[1:]), leaf.dtype)


def _widened(room: np.ndarray, filled: int, dtype: np.dtype) -> np.ndarray:
    if dtype == room.dtype:
        return room
    wider = np.empty_like(room, dtype)
    wider[:filled] = room[:filled]
    return wider
