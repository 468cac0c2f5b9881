"""Names and writes a run's folder and its Parquet files, which are called *parts*.

A part is written as a hidden *draft*, and only gets its name once it is whole.
"""

import contextlib
import io
import itertools
import json
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from shmvec.recording.header import HEADER_KEY, Header
from shmvec.recording.pieces import Piece
from shmvec.recording.status import LAST_KEY, STATUS_NAME, Status
from shmvec.recording.steps_layout import CONTINUED_KEY, RESERVED, UNFINISHED_KEY
from shmvec.system.limits import naming_limits
from shmvec.system.paths import publish, sync_folder
from shmvec.system.streams import reserve_standard_streams

DRAFTS = ".part-*.draft"
# The size of a row group. A larger piece has a group to itself, so that it can be read alone.
GROUP_BYTES = 1 << 20

_FILE_BYTES = 256 << 20  # a file's limit before compression, if rows_per_file is not given
_SMALL_FILE_BYTES = 16 << 20  # up to this size before compression, a file is kept in memory


def part_name(part: int) -> str:
    return f"part-{part:06d}.parquet"


def new_run_folder(root: Path, env_id: str | None) -> Path:
    name = re.sub(r"[^\w.-]+", "-", (env_id or "").lower()).strip("._-")[:60] or "env"
    (root / name).mkdir(parents=True, exist_ok=True)
    taken = [int(m[1]) for n in os.listdir(root / name) if (m := re.fullmatch(r"run-\d+-(\d+)", n))]
    for number in itertools.count(max(taken, default=0) + 1):
        with contextlib.suppress(FileExistsError):  # another recorder was quicker
            (folder := root / name / f"run-000001-{number:05d}").mkdir()
            break
    return folder


class _Batch(NamedTuple):
    rows: pa.Table
    first_steps: dict[str, int]  # by episode, the number of its first step in these rows
    unfinished: list[str]  # the episodes that end in these rows, unfinished


class FileSeries:
    """Appends pieces to part-000000.parquet and its successors.

    A Parquet file cannot be read before it is complete, and a slow env takes hours to fill one.
    Starting a new file at every `save` would leave thousands, which are slow to open. So a small
    file is kept in memory, and each `save` replaces it on disk with a longer one.
    """

    _saved_rows: int
    _unsaved: list[_Batch]  # the rows added since the file was last saved; empty if it never was

    def __init__(
        self,
        folder: Path,
        header: Header,
        rows_per_file: int | None,
        compression: str,
        compressed: Collection[str],
    ) -> None:
        self._folder = folder
        self._header = header
        self._rows_per_file = rows_per_file or header.codec.ROWS_PER_FILE
        self._bytes_per_file = None if rows_per_file else _FILE_BYTES
        self._compression = compression
        self._compressed = compressed
        self._part = self._parts_on_disk = 0
        self._writer: Any = None
        self._schema: Any = None
        self._start_file()
        with self.naming_errors():
            self._write_status(closed=False)

    @property
    def _draft(self) -> Path:
        return self._folder / DRAFTS.replace("*", f"{self._part:06d}")

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Adds the file's path to an OSError, since pyarrow's errors do not name the file."""
        try:
            with naming_limits(f"write the recording in {self._folder}"):
                yield
        except OSError as error:
            if str(self._folder) in str(error):
                raise
            reason = os.strerror(error.errno) if error.errno else str(error)
            raise OSError(error.errno, reason, str(self._folder / part_name(self._part))) from error

    def append(self, pieces: list[Piece]) -> None:
        """Adds the pieces' rows. They go into one row group, unless the file ends among them."""
        codec = self._header.codec
        table, start = codec.encode(pieces), 0
        bounds = [0, *itertools.accumulate(map(codec.rows_of, pieces))]
        if self._rows and table.schema != self._schema:  # a new info, or wider actions
            self.finish_file()
        self._schema = table.schema
        while start < len(table):
            rows = table.slice(start, self._rows_per_file - self._rows)
            stop, batch = start + len(rows), _Batch(rows, {}, [])
            for i in range(bisect_right(bounds, start) - 1, bisect_left(bounds, stop)):
                piece, skipped = pieces[i], max(start - bounds[i], 0)
                batch.first_steps.setdefault(piece.episode_id, piece.first_step + skipped)
                if piece.unfinished and bounds[i + 1] <= stop:
                    batch.unfinished.append(piece.episode_id)
            start = stop
            self._add(batch)
            too_large = self._bytes_per_file is not None and self._nbytes >= self._bytes_per_file
            if self._rows == self._rows_per_file or too_large:
                self.finish_file()

    def save(self) -> None:
        """Puts all rows so far on disk. A small file can still grow; a large one is finished."""
        if self._writer is not None:
            self.finish_file()
        elif self._rows > self._saved_rows:
            self._write_out()
            self._saved_rows, self._unsaved = self._rows, []

    def finish_file(self) -> None:
        if self._rows:
            if self._rows > self._saved_rows:
                self._write_out()
            self._part += 1
            self._start_file()

    def close(self) -> None:
        if self._rows:
            self._write_out(last=True)
        self._write_status(closed=True)

    def abandon_file(self) -> None:
        """Gives up the current file after an error, and deletes its draft. Saved rows stay."""
        if self._writer is not None:
            self._writer.is_open = False  # or the writer would write a footer when collected
            with contextlib.suppress(OSError):
                self._file.close()
        with contextlib.suppress(OSError):
            self._draft.unlink()

    def _start_file(self) -> None:
        self._rows = self._saved_rows = self._nbytes = 0
        self._groups: list[pa.Table] = []  # all of the file's row groups, while the file is small
        self._unsaved = []
        self._unfinished: list[str] = []
        self._first_steps: dict[str, int] = {}

    def _add(self, batch: _Batch) -> None:
        """Adds rows to the current file.

        Only the last row group ever grows. So when a save replaces the file, a reader finds each
        row where it was before.
        """
        rows = batch.rows
        for episode, step in batch.first_steps.items():
            self._first_steps.setdefault(episode, step)
        self._unfinished += batch.unfinished
        if self._saved_rows:
            self._unsaved.append(batch)
        self._rows += len(rows)
        self._nbytes += (nbytes := rows.nbytes)
        if self._writer is not None:
            self._writer.write_table(rows)
        elif self._groups and self._groups[-1].nbytes + nbytes <= GROUP_BYTES:
            self._groups[-1] = pa.concat_tables([self._groups[-1], rows]).combine_chunks()
        else:
            self._groups.append(rows)
        if self._writer is None and self._nbytes > _SMALL_FILE_BYTES:
            self._open()
            self._groups = []

    def _open(self) -> None:
        """Starts the draft, with the row groups that are in memory."""
        columns = _leaf_columns(self._schema)
        reserve_standard_streams()
        self._file = pa.OSFile(str(self._draft), "wb")
        self._writer = pq.ParquetWriter(
            self._file,
            self._schema.with_metadata({HEADER_KEY: self._header.to_json(self._part)}),
            compression={
                path: self._compression if _column_of(path) in self._compressed else "none"
                for path in columns
            },
            # Parquet stores a byte in an INT32, which a dictionary shrinks again.
            use_dictionary=["eps_id", *(path for path in columns if columns[path] == "INT32")],
            write_statistics=False,
            write_page_checksum=True,
            write_batch_size=1024 if "item" not in columns else 1,  # a page must stay below 2 GiB
        )
        for group in self._groups:
            self._writer.write_table(group)

    def _write_out(self, last: bool = False) -> None:
        """Writes the current file to disk.

        Windows cannot replace a file that a reader has open. The saved file then stays as it is,
        and the unsaved rows start the next part.
        """
        try:
            self._write_part(last)
        except PermissionError:
            if not self._saved_rows:
                raise
            self._draft.unlink()
            self._part, unsaved = self._part + 1, self._unsaved
            self._start_file()
            for batch in unsaved:
                self._add(batch)
            if unsaved:
                self._write_part(last)

    def _write_part(self, last: bool) -> None:
        """Completes the draft, and gives it the part's name."""
        if self._writer is None:
            self._open()
        continued = {name: step for name, step in self._first_steps.items() if step}
        footer = {UNFINISHED_KEY: self._unfinished, CONTINUED_KEY: continued, LAST_KEY: last}
        self._writer.add_key_value_metadata({k: json.dumps(v) for k, v in footer.items()})
        self._writer.close()
        self._file.close()
        self._writer = None
        self._publish(part_name(self._part), patient=not self._saved_rows)
        if self._parts_on_disk == self._part:
            self._parts_on_disk += 1
            # The status may lag behind the parts, which does no harm.
            with contextlib.suppress(PermissionError):
                self._write_status(closed=False)

    def _write_status(self, closed: bool) -> None:
        self._draft.write_text(Status(self._header.run, self._parts_on_disk, closed).to_json())
        self._publish(STATUS_NAME, patient=closed)

    def _publish(self, name: str, patient: bool) -> None:
        publish(self._draft, self._folder / name, patient)
        # The file's name must be on disk too. Until the run has a part, so must the names of the
        # run's folder and of the env's folder.
        for folder in [self._folder, *self._folder.parents][: 1 if self._parts_on_disk else 3]:
            sync_folder(folder)


def _leaf_columns(schema: pa.Schema) -> dict[str, str]:
    """The physical type of each of Parquet's columns, by path."""
    empty = io.BytesIO()
    pq.ParquetWriter(empty, schema).close()
    return {column.path: column.physical_type for column in pq.read_metadata(empty).schema}


def _column_of(path: str) -> str:
    name = path.partition(".")[0]
    return name if name in RESERVED else "extras"
