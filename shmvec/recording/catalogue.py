"""Lists a run's episodes, and where their steps lie, without reading their arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from shmvec.recording.header import Header, RecordingError
from shmvec.recording.pieces import Extent
from shmvec.recording.runs import OnDamage, StoredRun, opened


@dataclass(eq=False)
class RowGroup:
    """A row group of one of a run's Parquet files. It is the unit in which arrays are read."""

    header: Header
    file: Path
    part: int
    index: int
    steps: int
    nbytes: int  # before compression


@dataclass(eq=False, slots=True)
class Entry:
    """One episode in the catalogue: its totals, and the row groups that hold its steps."""

    id: str
    whole: bool  # whether no step is missing, from the episode's start to its last recorded step
    extents: list[tuple[RowGroup, Extent]] = field(default_factory=list)
    steps: int = 0
    reward: float = 0.0

    @property
    def flags(self) -> tuple[bool, bool, bool]:
        """Whether the episode is terminated, whether truncated, and whether unfinished."""
        last = self.extents[-1][1]
        return last[-3:] if last.terminated or last.truncated else (False, True, True)


def entries_of(run: StoredRun, on_damage: OnDamage, gaps_are_told: bool) -> Iterator[Entry]:
    """Yields each whole episode of the run as it ends, and at last those that never ended.

    An episode that lacks steps is left out. If a file is missing, that explains such episodes, and
    the user needs to hear of it only once. `gaps_are_told` says that they have already. Any other
    episode that lacks steps is reported to `on_damage`.
    """
    under_way: dict[str, Entry] = {}  # by env
    since_gap: set[str] = set()  # the envs that have had steps since the last missing part
    expected = 0  # the number of the next part, if none is missing
    gap = None  # the number of the part that follows the last missing one

    def if_whole(entry: Entry) -> Iterator[Entry]:
        nonlocal gaps_are_told
        if entry.whole:
            yield entry
        elif gap is None:
            on_damage(RecordingError(f"the run in {run.folder} lacks steps of episode {entry.id}"))
        elif not gaps_are_told:
            gaps_are_told = True
            on_damage(
                RecordingError(f"episode {entry.id} may begin before {file}: read the whole run")
            )

    for part, file in run.files.items():
        try:
            extents = _survey(run.header, file, part)
        except RecordingError as error:
            on_damage(error)
            extents, expected, gaps_are_told = [], -1, True
        if part != expected:
            gap, since_gap = part, set()
            for entry in under_way.values():
                entry.whole = False
        expected = part + 1
        for group, extent in extents:
            env = extent.episode_id.rpartition("-")[0]
            if env in under_way and under_way[env].id != extent.episode_id:
                yield from if_whole(under_way.pop(env))
            if env not in under_way:
                # After a missing file, an env's first extent may be the middle of an episode. Later
                # formats say at which step an extent starts, but format 1 does not. There, such an
                # extent is left out, unless each row of the layout is a whole episode.
                unsure = extent.first_step is None and run.header.layout == "steps"
                doubtful = unsure and gap is not None and env not in since_gap
                under_way[env] = Entry(extent.episode_id, whole=not doubtful)
            since_gap.add(env)
            entry = under_way[env]
            entry.whole &= extent.first_step in (None, entry.steps)
            entry.extents.append((group, extent))
            entry.steps += extent.steps
            entry.reward += extent.reward
            if extent.terminated or extent.truncated:
                yield from if_whole(under_way.pop(env))
    if gaps_are_told and run.status and run.status.parts > expected:
        # The run's last parts are lost, and the episodes under way may have gone on in them.
        return
    for entry in under_way.values():
        yield from if_whole(entry)


def _survey(header: Header, file: Path, part: int) -> list[tuple[RowGroup, Extent]]:
    found = []
    with opened(file) as parquet:
        for index, extents in enumerate(header.codec.survey(parquet)):
            nbytes = parquet.metadata.row_group(index).total_byte_size
            group = RowGroup(
                header, file, part, index, sum(extent.steps for extent in extents), nbytes
            )
            found += [(group, extent) for extent in extents]
    return found
