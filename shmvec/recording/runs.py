"""Finds the files under a path, and sorts them into runs."""

import contextlib
import fnmatch
import json
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from shmvec.recording.files import DRAFTS, part_name
from shmvec.recording.header import HEADER_KEY, Header, RecordingError
from shmvec.recording.status import LAST_KEY, STATUS_NAME, Status
from shmvec.system.paths import local_path, open_published

# A function that is called for each damaged file and each gap. If it returns instead of raising,
# reading goes on with what is whole.
OnDamage = Callable[[RecordingError], None]


def damage_handler(skip: bool) -> OnDamage:
    return _warn if skip else _raise


@dataclass
class StoredRun:
    """The files that one recorder has written, as found on disk."""

    header: Header
    files: dict[int, Path] = field(default_factory=dict)  # by part, in order
    status: Status | None = None  # formats 1 and 2 have none

    @property
    def folder(self) -> Path:
        return next(iter(self.files.values())).parent

    def gaps(self, unreadable: set[Path]) -> Iterator[RecordingError]:
        """Yields an error for each stretch of missing parts, and for a missing status file.

        A single part that exists but is `unreadable` is left out, since it has been reported
        already.
        """
        expected = 0
        for part in [*self.files, self.status.parts if self.status else 0]:
            told = part == expected + 1 and self.folder / part_name(expected) in unreadable
            if part > expected and not told:
                yield _lacking(self.folder, expected, part)
            expected = part + 1
        if (
            self.status is None
            and self.header.format >= 3
            and self.folder / STATUS_NAME not in unreadable
        ):
            yield RecordingError(
                f"the run in {self.folder} lacks {STATUS_NAME}, so it may lack its last parts too. "
                "Copy that file as well, or read what is there with skip_damaged=True"
            )


def _lacking(folder: Path, start: int, stop: int) -> RecordingError:
    first, last = part_name(start), part_name(stop - 1)
    parts = first if first == last else f"{first} to {last}"
    return RecordingError(f"the run in {folder} lacks {parts}")


@dataclass
class Source:
    """The files of a recording that were found at a path, which is a folder or a single file.

    A single file may be any part of its run, so the run's other parts do not count as missing.
    """

    files: list[Path]
    dangling: list[Path]
    is_folder: bool
    drafts: list[Path] = field(default_factory=list)  # files that were never finished
    statuses: dict[Path, Status | RecordingError] = field(default_factory=dict)

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Source":
        if not (root := local_path(path)).is_dir():
            root.stat()
            return cls([root], [], is_folder=False)
        source, has_runs = cls([], [], is_folder=True), False
        for folder, names in _walk(root):
            has_runs |= folder.name.startswith("run-") or STATUS_NAME in names
            if STATUS_NAME in names:
                try:
                    source.statuses[folder / STATUS_NAME] = Status.read(folder / STATUS_NAME)
                except RecordingError as error:
                    source.statuses[folder / STATUS_NAME] = error
                # List the folder again. A run that is still recording may have added a part since
                # the first listing, and the status just read may count that part.
                names = [entry.name for entry in os.scandir(folder) if not entry.is_dir()]
            source.drafts += [folder / name for name in fnmatch.filter(names, DRAFTS)]
            for file in (folder / name for name in names if not name.startswith(".")):
                if not file.exists():
                    source.dangling.append(file)
                elif file.suffix == ".parquet":
                    source.files.append(file)
        if not (source.files or source.dangling or has_runs):
            raise FileNotFoundError(f"there is no recording in {root}")
        source.files.sort()
        return source

    def killed_before_a_part(self) -> list[Path]:
        """The folders of the runs that have nothing on disk, and were not closed."""
        return [
            file.parent
            for file, status in self.statuses.items()
            if isinstance(status, Status) and not (status.parts or status.closed)
        ]

    def runs(self, on_damage: OnDamage) -> list[StoredRun]:
        """Sorts the files into runs, reading only their footers.

        A part that is there twice, as a link or a copy, counts once.
        """
        for link in filter(Path.is_symlink, self.dangling):
            is_ours = link.name.startswith("run-") or link.suffix == ".parquet" or not self.files
            (on_damage if is_ours else _warn)(RecordingError(f"the link {link} leads nowhere"))
        runs: dict[str, StoredRun] = {}
        unreadable = set()
        for file in self.files:
            try:
                _add(file, runs)
            except RecordingError as error:
                unreadable.add(file)
                on_damage(error)
        for file, status in self.statuses.items():
            if isinstance(status, RecordingError):
                unreadable.add(file)
                on_damage(status)
            elif run := runs.get(status.run):
                run.status = max(status, run.status or status)
            elif status.parts and not any(each.parent == file.parent for each in unreadable):
                on_damage(_lacking(file.parent, 0, status.parts))
        for run in runs.values():
            run.files = dict(sorted(run.files.items()))
            for gap in run.gaps(unreadable) if self.is_folder else ():
                on_damage(gap)
        return list(runs.values())


@contextlib.contextmanager
def opened(file: Path) -> Iterator[pq.ParquetFile]:
    """Opens a Parquet file. An error in the `with` block becomes a RecordingError that names it."""
    with open_published(file) as handle:
        try:
            yield pq.ParquetFile(handle, page_checksum_verification=True)
        except MemoryError:
            raise
        except Exception as error:
            problem = f"something is missing: {error}" if type(error) is KeyError else error
            raise RecordingError(f"cannot read {file}: {problem}") from error


def _add(file: Path, runs: dict[str, StoredRun]) -> None:
    with opened(file) as parquet:
        if HEADER_KEY not in (footer := parquet.metadata.metadata or {}):
            raise ValueError(
                "it lacks the metadata key shmvec, with the spaces. It was not written by shmvec, "
                "or was rewritten by a program that drops metadata, as pandas does"
            )
        data: dict[str, Any] = json.loads(footer[HEADER_KEY])
        Header.check_format(data)
        if type(part := data["part"]) is not int or part < 0:
            raise ValueError(f"its part is {part!r}")
        if (run := runs.get(data["run"])) is None:
            run = runs[data["run"]] = StoredRun(Header.from_json(data))
        twin = run.files.setdefault(part, file)
        # A file is never compared with itself: a recorder may replace it between the two looks.
        if twin != file and twin.stat().st_size != file.stat().st_size:
            raise ValueError(f"it is the same part of the same run as {twin}, but differs from it")
        if json.loads(footer.get(LAST_KEY, "false")):
            run.status = Status(data["run"], part + 1, closed=True)
        if run.header.origin.get("seed") is None:  # a later part may have the seed
            run.header.origin = Header.origin_in(data)


def _walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder from `root` down, with the names of its files.

    The walk follows links, but enters no folder twice. Path.rglob would not do, because it silently
    skips a folder that it cannot open.
    """
    entered = set()
    for folder, inner, names in os.walk(root, onerror=_unless_lost_and_found, followlinks=True):
        if (real := Path(folder).resolve()) in entered:
            inner.clear()
        else:
            entered.add(real)
            inner.sort()
            yield Path(folder), names


def _unless_lost_and_found(error: OSError) -> None:
    if not isinstance(error, PermissionError) or Path(error.filename).name != "lost+found":
        raise error


def _raise(error: RecordingError) -> None:
    raise error


def _warn(error: RecordingError) -> None:
    warnings.warn(f"skipping what is not whole: {error}", stacklevel=2)
