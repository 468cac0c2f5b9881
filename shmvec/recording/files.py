"""A run's folder and its Parquet files: naming, and appearing only when whole."""

import contextlib
import io
import itertools
import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shmvec.recording.header import HEADER_KEY, LAYOUTS, UNFINISHED_KEY, Header
from shmvec.system.segment import reserve_standard_streams

_FILE_BYTES = 256 << 20  # before compression; only without rows_per_file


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
    """Appends tables to part-000000.parquet and its successors."""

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
        self._rows_per_file = rows_per_file or LAYOUTS[header.layout].ROWS_PER_FILE
        self._bytes_per_file = None if rows_per_file else _FILE_BYTES
        self._compression = compression
        self._compressed = compressed
        self._part = 0
        self._writer: Any = None

    @property
    def _draft(self) -> Path:
        return self._folder / f".part-{self._part:06d}.draft"

    def append(self, table: pa.Table, unfinished: dict[int, str]) -> None:
        start = 0
        while start < len(table):
            if self._writer is None:
                self._open(table.schema)
            rows = table.slice(start, self._rows_per_file - self._rows)
            self._writer.write_table(rows)
            self._unfinished += [i for row, i in unfinished.items() if 0 <= row - start < len(rows)]
            start += len(rows)
            self._rows += len(rows)
            self._nbytes += rows.nbytes
            too_large = self._bytes_per_file is not None and self._nbytes >= self._bytes_per_file
            if self._rows == self._rows_per_file or too_large:
                self.finish_file()

    def _open(self, schema: pa.Schema) -> None:
        columns = _leaf_columns(schema)
        self._rows = self._nbytes = 0
        self._unfinished: list[str] = []
        reserve_standard_streams()
        self._file = pa.OSFile(str(self._draft), "wb")
        self._writer = pq.ParquetWriter(
            self._file,
            schema.with_metadata({HEADER_KEY: self._header.to_json(self._part)}),
            compression={
                path: self._compression if path.split(".")[0] in self._compressed else "none"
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
            self._writer.add_key_value_metadata({UNFINISHED_KEY: json.dumps(self._unfinished)})
            self._writer.close()
            self._file.close()
            with self._draft.open("r+b") as draft:  # before pyarrow 25, its files have no fileno()
                os.fsync(draft)
            self._draft.rename(self._folder / f"part-{self._part:06d}.parquet")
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
