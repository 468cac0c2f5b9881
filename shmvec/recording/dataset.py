"""Dataset: a recording whose episodes can be counted and picked."""

import operator
import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from shmvec.recording.catalogue import Entry, entries_of
from shmvec.recording.header import RecordingError
from shmvec.recording.reader import Episode, read, readable
from shmvec.recording.runs import Source, StoredRun, damage_handler


class Dataset:
    """The episodes of a recording, with `len`, indexing and iteration.

    Index it with a number, a slice, a list of numbers or a mask such as `dataset.returns > 0`.
    Episodes come run by run, and each env's in order; those of different envs are only roughly in
    order of time. Iterating is faster than indexing, and holds one episode at a time, or about 16
    MiB of short ones; more if a steps layout has hundreds of envs. `len`, `returns` and `lengths`
    read no observations, except from format 1's episodes layout.

    Args:
        path: A file, or a folder to search. Symbolic links are followed, and a run is read once
            however many links or copies lead to it. Files written later are not included.
        skip_damaged: Makes damage a warning, and keeps the episodes that have no step in what is
            lost. The first use of `len`, an index, `returns` or `lengths` then reads everything.

    Attributes:
        env_id: The env's id, if all runs share it.
        observation_space: The observation space of one env.
        action_space: The action space of one env.
        metadata: The entries of the recorders' `metadata` that all runs share.
        runs: A dict for each run, with "id", "path", "env_id", "format", "layout", "infos",
            "closed", "parts" and the entries of its origin.

    Raises `RecordingError` for a damaged, foreign or newer file, a run that lacks a part, or runs
    with different spaces. A run that was killed, or still goes on, is no damage: "closed" is False,
    and its open episodes are unfinished.
    """

    def __init__(self, path: str | os.PathLike[str], *, skip_damaged: bool = False) -> None:
        source, self._on_damage = Source.at(path), damage_handler(skip_damaged)
        self._runs, self._is_folder = source.runs(self._on_damage), source.is_folder
        self._skip_damaged = skip_damaged
        if not self._runs:
            raise RecordingError(
                f"{path} holds no episode. A recorder's first file appears a few seconds after its "
                "first step or, in the episodes layout, its first whole episode"
            )
        first = self._runs[0].header
        self.observation_space, self.action_space = first.observation_space, first.action_space
        for run in self._runs:
            if not run.header.has_spaces_of(first):
                raise RecordingError(
                    f"the run in {run.folder} is of another env than that in "
                    f"{self._runs[0].folder}: their spaces differ"
                )
        self.runs = [describe(run) for run in self._runs]
        alike = all(run["env_id"] == first.env_id for run in self.runs)
        self.env_id = first.env_id if alike else None
        self.metadata = {
            key: value
            for key, value in self.runs[0]["metadata"].items()
            if all(_has(run["metadata"], key, value) for run in self.runs)
        }

    @cached_property
    def returns(self) -> np.ndarray:
        """The sum of each episode's rewards."""
        return np.array([entry.reward for entry in self._entries], np.float64)

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of each episode's steps."""
        return np.array([entry.steps for entry in self._entries], np.int64)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        """An Episode; or a list of them for a slice, a list of indices or a mask."""
        strict, entries = damage_handler(skip=False), self._entries
        if isinstance(index, slice):
            return list(read(entries[index], strict))
        if np.ndim(index) == 0:
            if not -len(self) <= operator.index(index) < len(self):
                raise IndexError(f"episode {index} is out of range for {len(self)} episodes")
            return next(read([entries[index]], strict))
        if np.ndim(index) > 1 or isinstance(index, tuple):
            raise IndexError("a dataset has one axis")
        chosen = [entries[i] for i in np.arange(len(self))[index].tolist()]
        distinct = dict.fromkeys(chosen)
        episodes = dict(zip(distinct, read(distinct, strict), strict=True))
        return [episodes[entry] for entry in chosen]

    def __iter__(self) -> Iterator[Episode]:
        return read(vars(self).get("_entries") or self._listed(), self._on_damage)

    @cached_property
    def _entries(self) -> list[Entry]:
        listed = self._listed()
        return readable(listed, self._on_damage) if self._skip_damaged else list(listed)

    def _listed(self) -> Iterator[Entry]:
        for run in self._runs:
            yield from entries_of(run, self._on_damage, self._is_folder)


def describe(run: StoredRun) -> dict[str, Any]:
    header = run.header
    facts = {"id": header.run, "path": run.folder, "env_id": header.env_id}
    facts |= {"format": header.format, "layout": header.layout, "infos": header.infos}
    facts |= {"closed": run.status and run.status.closed, "parts": run.status and run.status.parts}
    return header.origin | facts


def _has(metadata: dict[str, Any], key: str, value: Any) -> bool:
    return key in metadata and (metadata[key] is value or metadata[key] == value)
