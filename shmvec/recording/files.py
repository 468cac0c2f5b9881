"""A run's folder and its Parquet files: naming, and appearing only when whole."""

import contextlib
import io
import itertools
import json
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shmvec.recording.header import HEADER_KEY, Header
from shmvec.recording.pieces import Piece
from shmvec.recording.steps_layout import CONTINUED_KEY, RESERVED, UNFINISHED_KEY
from shmvec.system.segment import reserve_standard_streams

DRAFTS = ".part-*.draft"

_FILE_BYTES = 256 << 20  # before compression; only without rows_per_file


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


class FileSeries:
    """Appends pieces to part-000000.parquet and its successors."""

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
        self._part = 0
        self._writer: Any = None

    @property
    def _draft(self) -> Path:
        return self._folder / DRAFTS.replace("*", f"{self._part:06d}")

    def append(self, pieces: list[Piece]) -> None:
        """As one row group, unless a file ends within it."""
        codec = self._header.codec
        table, start = codec.encode(pieces), 0
        bounds = [0, *itertools.accumulate(map(codec.rows_of, pieces))]
        if self._writer is not None and table.schema != self._writer.schema:  # an info is new
            self.finish_file()
        while start < len(table):
            if self._writer is None:
                self._open(table.schema)
            rows = table.slice(start, self._rows_per_file - self._rows)
            self._writer.write_table(rows)
            stop = start + len(rows)
            for i in range(bisect_right(bounds, start) - 1, bisect_left(bounds, stop)):
                piece, skipped = pieces[i], max(start - bounds[i], 0)
                self._first_steps.setdefault(piece.episode_id, piece.first_step + skipped)
                if piece.unfinished and bounds[i + 1] <= stop:
                    self._unfinished.append(piece.episode_id)
            start = stop
            self._rows += len(rows)
            self._nbytes += rows.nbytes
            too_large = self._bytes_per_file is not None and self._nbytes >= self._bytes_per_file
            if self._rows == self._rows_per_file or too_large:
                self.finish_file()

    def _open(self, schema: pa.Schema) -> None:
        columns = _leaf_columns(schema)
        self._rows = self._nbytes = 0
        self._unfinished: list[str] = []
        self._first_steps: dict[str, int] = {}
        reserve_standard_streams()
        self._file = pa.OSFile(str(self._draft), "wb")
        self._writer = pq.ParquetWriter(
            self._file,
            schema.with_metadata({HEADER_KEY: self._header.to_json(self._part)}),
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

    def finish_file(self) -> None:
        if self._writer is not None:
            continued = {name: step for name, step in self._first_steps.items() if step}
            footer = {UNFINISHED_KEY: self._unfinished, CONTINUED_KEY: continued}
            self._writer.add_key_value_metadata({k: json.dumps(v) for k, v in footer.items()})
            self._writer.close()
            self._file.close()
            _sync(self._draft)
            self._draft.rename(self._folder / part_name(self._part))
            # The names must be on disk too: at first, also those of the run's and the env's folder.
            for folder in [self._folder, *self._folder.parents][: 1 if self._part else 3]:
                with contextlib.suppress(OSError):  # some file systems cannot sync a folder
                    _sync(folder)
            self._writer = None
            self._part += 1

    def abandon_file(self) -> None:
        if self._writer is not None:
            self._writer.is_open = False  # or it would try to write a footer when collected
            with contextlib.suppress(OSError):
                self._file.close()
        with contextlib.suppress(OSError):
            self._draft.unlink()


def _leaf_columns(schema: pa.Schema) -> dict[str, str]:
    """The physical type of each of Parquet's columns, by path."""
    empty = io.BytesIO()
    pq.ParquetWriter(empty, schema).close()
    return {column.path: column.physical_type for column in pq.read_metadata(empty).schema}


def _column_of(path: str) -> str:
    name = path.partition(".")[0]
    return name if name in RESERVED else "extras"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
