"""Stored files, damage, gaps and paths."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from diaries import layouts

from shmvec.recording import (
    RecordingError,
    read_episodes,
)

FIXTURE = Path(__file__).parent / "format-1"


@layouts
def test_format_1_still_opens(layout):
    episodes = list(read_episodes(FIXTURE / layout))
    expected = json.loads((FIXTURE / "expected.json").read_text())
    assert [summary(episode) for episode in episodes] == expected


def summary(episode):
    def plain(value):
        if isinstance(value, dict):
            return {key: plain(part) for key, part in value.items()}
        return (
            value.tolist()
            if isinstance(value, np.ndarray)
            else [*map(plain, value)]
            if isinstance(value, tuple)
            else value
        )

    return plain({key: value for key, value in vars(episode).items() if key != "id"})


def newer(file):
    table = pq.read_table(file)
    header = json.loads(table.schema.metadata[b"shmvec"]) | {"format": 2}
    pq.write_table(table.replace_schema_metadata({"shmvec": json.dumps(header)}), file)


def flip_a_bit(file):
    column = pq.read_metadata(file).row_group(0).column(0)
    data = bytearray(file.read_bytes())
    data[
        (column.dictionary_page_offset or column.data_page_offset)
        + column.total_compressed_size
        - 3
    ] ^= 1
    file.write_bytes(data)


@layouts
@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-20]), ""),
        (
            lambda file: pq.write_table(pa.table({"item": [pickle.dumps(1)]}), file),
            "not written by shmvec",
        ),
        (newer, "format is 2"),
        (flip_a_bit, "checksum"),
    ],
)
def test_bad_files_are_named(harm, reason, layout, tmp_path):
    file = Path(shutil.copy(next((FIXTURE / layout).rglob("*.parquet")), tmp_path))
    harm(file)
    with pytest.raises(RecordingError, match=f"{file}.*{reason}"):
        list(read_episodes(tmp_path))
