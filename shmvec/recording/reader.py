"""Reads episodes, a few at a time."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, starmap
from operator import itemgetter
from typing import Any

import numpy as np

from shmvec.recording.catalogue import Entry, RowGroup, entries_of
from shmvec.recording.header import RecordingError
from shmvec.recording.pieces import Extent, Joiner, Notes, Piece, mask_key, nested
from shmvec.recording.runs import OnDamage, Source, damage_handler, opened
from shmvec.recording.storable import Leaves
from shmvec.spaces.tree import SpaceTree

# Short episodes share row groups, so they are read together, in batches of _BATCH_BYTES. A batch
# grows beyond that until it uses _LEAST_SHARE of the steps in its row groups. That keeps the time
# in proportion to the data.
_BATCH_BYTES = 16 << 20
_LEAST_SHARE = 1 / 16
_STEP_OVERHEAD = 128


@dataclass(frozen=True, eq=False)
class Episode:
    """One recorded episode. `len(episode)` is the number of its steps.

    Attributes:
        id: The episode's id, unique across runs.
        observations: Batched over time as Gymnasium batches over envs, with one more than steps.
        actions: Batched in the same way.
        rewards: One for each step.
        terminated: Whether the env has terminated the episode.
        truncated: Whether the episode was cut short, by the env or by the recording.
        unfinished: Whether the recording has stopped before the env ended the episode.
        infos: For each key, a NumPy masked array with an entry for each step, masked where the env
            did not report the key. torch drops the mask, so use `.filled(0)` first. A key that the
            run has not seen is read as masked floats.
        extras: For each key, an array with the entry that came with each action.
    """

    id: str
    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    unfinished: bool
    infos: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rewards)


def read_episodes(path: str | os.PathLike[str], *, skip_damaged: bool = False) -> Iterator[Episode]:
    """Iterates over episodes as `Dataset` does, but the runs may be of different envs.

    Raises `RecordingError` for a file that cannot be read, or a run that lacks a part. With
    `skip_damaged` that is a warning, and the episodes that are whole are read.
    """
    source, on_damage = Source.at(path), damage_handler(skip_damaged)

    def episodes() -> Iterator[Episode]:
        for run in source.runs(on_damage):
            yield from read(entries_of(run, on_damage, source.is_folder), on_damage)

    return episodes()


def read(entries: Iterable[Entry], on_damage: OnDamage) -> Iterator[Episode]:
    return starmap(_episode, _joined(entries, on_damage))


def readable(entries: Iterable[Entry], on_damage: OnDamage) -> list[Entry]:
    """Returns the entries whose episodes are undamaged. To find that out, it reads them all."""
    return list(map(itemgetter(0), _joined(entries, on_damage)))


def _joined(entries: Iterable[Entry], on_damage: OnDamage) -> Iterator[tuple[Entry, Piece]]:
    failed: set[RowGroup] = set()
    for batch in _batches(entries):
        joiners = {entry: Joiner(entry.steps) for entry in batch}
        _fill(joiners, failed, on_damage)
        for entry in list(joiners):
            yield entry, joiners.pop(entry).whole


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    groups: set[RowGroup] = set()
    nbytes = wanted = to_read = 0
    for entry in entries:
        batch.append(entry)
        wanted += entry.steps
        for group, extent in entry.extents:
            each = max(group.header.step_nbytes, group.nbytes // group.steps) + _STEP_OVERHEAD
            nbytes += extent.steps * each
            to_read += 0 if group in groups else group.steps
            groups.add(group)
        if nbytes >= _BATCH_BYTES and wanted >= to_read * _LEAST_SHARE:
            yield batch
            batch, groups, nbytes, wanted, to_read = [], set(), 0, 0, 0
    yield batch


def _fill(joiners: dict[Entry, Joiner], failed: set[RowGroup], on_damage: OnDamage) -> None:
    """Gives each joiner its pieces, reading each row group once.

    An episode that has steps in a damaged row group is removed from `joiners`.
    """
    wanted: dict[RowGroup, list[tuple[Entry, Extent]]] = defaultdict(list)
    for entry in joiners:
        for group, extent in entry.extents:
            wanted[group].append((entry, extent))
    in_order = sorted(wanted, key=lambda group: (group.header.run, group.part, group.index))
    for file, groups in groupby(in_order, lambda group: group.file):
        left = [group for group in groups if group not in failed]
        while left:
            try:
                with opened(file) as parquet:
                    while left:
                        _add(parquet, left[0], wanted[left[0]], joiners)
                        del left[0]
            except RecordingError as error:
                on_damage(error)
                failed.add(left.pop(0))
    for group in failed & wanted.keys():
        for entry, _ in wanted[group]:
            joiners.pop(entry, None)


def _add(
    parquet: Any, group: RowGroup, wanted: list[tuple[Entry, Extent]], joiners: dict[Entry, Joiner]
) -> None:
    table = parquet.read_row_group(group.index, use_threads=False)
    pieces = group.header.codec.decode(table, [extent for _, extent in wanted])
    for (entry, _), piece in zip(wanted, pieces, strict=True):
        joiners[entry].add(piece)


def _episode(entry: Entry, whole: Piece) -> Episode:
    header = entry.extents[0][0].header
    observations, actions = header.trees
    return Episode(
        entry.id,
        _batched(observations, whole.observations),
        _batched(actions, whole.actions),
        whole.rewards,
        *entry.flags,
        _infos(whole.notes, header.infos, entry.steps),
        nested(whole.notes, "extras"),
    )


def _batched(tree: SpaceTree, leaves: Leaves) -> Any:
    return tree.nest([tuple(leaf) if leaf.dtype == object else leaf for leaf in leaves])


def _infos(notes: Notes, names: list[str], steps: int) -> dict[str, Any]:
    masked = {}
    for key, values in notes.items():
        if (present := notes.get(mask_key(key))) is not None:
            missing = np.zeros(values.shape, bool)
            missing[~present] = True
            masked[key] = np.ma.MaskedArray(values, missing)
    found = nested(masked, "infos")
    return {
        name: found[name] if name in found else np.ma.MaskedArray(np.full(steps, np.nan), True)
        for name in names
    }
