"""Streams a recording back as episodes."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from shmvec.recording.header import HEADER_KEY, UNFINISHED_KEY, Header, RecordingError
from shmvec.recording.pieces import Piece, joined
from shmvec.recording.storable import Leaves
from shmvec.spaces.tree import SpaceTree


@dataclass(frozen=True, eq=False)
class Episode:
    """Observations and actions are batched over time as Gymnasium batches them over envs."""

    id: str
    observations: Any  # one more than there are steps
    actions: Any
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    unfinished: bool  # truncated because the recording of it stopped, not by the env

    def __len__(self) -> int:
        return len(self.rewards)


def read_episodes(path: str | os.PathLike[str]) -> Iterator[Episode]:
    """The episodes of one file, or of all files below a folder, run by run, as each ends."""
    return _episodes(find_files(path))


def find_files(path: str | os.PathLike[str]) -> list[Path]:
    root = Path(path).expanduser()
    if not root.is_dir():
        root.stat()
        return [root]
    folders = os.walk(root, onerror=_raise)  # rglob would skip what it cannot open
    files = sorted(Path(at, n) for at, _, names in folders for n in names if n.endswith(".parquet"))
    if not files and not root.name.startswith("run-") and not any(root.rglob("run-*")):
        raise FileNotFoundError(f"there is no recording in {root}")
    return files


def _raise(error: OSError) -> None:
    if not isinstance(error, PermissionError) or Path(error.filename).name != "lost+found":
        raise error


@contextlib.contextmanager
def opened(file: Path) -> Iterator[tuple[pq.ParquetFile, Header, int]]:
    """The file, its header and its number. Whatever goes wrong inside names the file."""
    with file.open("rb") as handle:
        try:
            parquet = pq.ParquetFile(handle, page_checksum_verification=True)
            if HEADER_KEY not in (parquet.metadata.metadata or {}):
                raise ValueError("it was not written by shmvec")
            yield parquet, *Header.from_json(parquet.metadata.metadata[HEADER_KEY])
        except MemoryError:
            raise
        except Exception as error:
            raise RecordingError(f"cannot read {file}: {error}") from error


def _episodes(files: list[Path]) -> Iterator[Episode]:
    assembler, expected = None, None
    for file in files:
        with opened(file) as (parquet, header, part):
            if assembler is None or (header.run, part) != expected:  # a new run, or a file is gone
                yield from assembler.rest() if assembler else ()
                assembler = _Assembler(*header.trees())
            expected = header.run, part + 1
            layout = header.new_layout()
            unfinished = set(json.loads(parquet.metadata.metadata[UNFINISHED_KEY]))
            for group in range(parquet.num_row_groups):
                for piece in layout.decode(parquet.read_row_group(group, use_threads=False)):
                    piece.unfinished |= piece.episode_id in unfinished
                    yield from assembler.add(piece)
    yield from assembler.rest() if assembler else ()


class _Assembler:
    """Holds at most one incomplete episode for each env."""

    def __init__(self, observations: SpaceTree, actions: SpaceTree) -> None:
        self._observations = observations
        self._actions = actions
        self._open: dict[str, list[Piece]] = {}

    def add(self, piece: Piece) -> Iterator[Episode]:
        env = piece.episode_id.rpartition("-")[0]
        if env in self._open and self._open[env][0].episode_id != piece.episode_id:
            yield self._episode(env)
        self._open.setdefault(env, []).append(piece)
        if piece.done:
            yield self._episode(env)

    def rest(self) -> Iterator[Episode]:
        return map(self._episode, list(self._open))

    def _episode(self, env: str) -> Episode:
        whole = joined(self._open.pop(env))
        whole = whole if whole.done else whole.cut_short()
        return Episode(
            whole.episode_id,
            _batched(self._observations, whole.observations),
            _batched(self._actions, whole.actions),
            whole.rewards,
            whole.terminated,
            whole.truncated,
            whole.unfinished,
        )


def _batched(tree: SpaceTree, leaves: Leaves) -> Any:
    return tree.nest([tuple(leaf) if leaf.dtype == object else leaf for leaf in leaves])
