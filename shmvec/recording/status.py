"""A run's status file, which says how many parts the run has, and whether it was closed."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from shmvec.recording.header import RecordingError
from shmvec.system.paths import open_published

# Readers of Parquet folders, such as pyarrow's and Ray's, skip a name that starts with "_".
STATUS_NAME = "_run.json"
LAST_KEY = b"shmvec.last"  # a key in a part's footer: whether close() has finished that part


@dataclass(frozen=True, order=True)
class Status:
    """The contents of the status file. Of two statuses of one run, the later compares greater."""

    run: str
    parts: int  # the status is written after a part, so a killed run may have one part more
    closed: bool

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def read(cls, file: Path) -> "Status":
        try:
            with open_published(file) as handle:
                data = json.load(handle)
            status = cls(data["run"], data["parts"], data["closed"])
            if list(map(type, asdict(status).values())) != [str, int, bool] or status.parts < 0:
                raise ValueError("a value has the wrong type")
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise RecordingError(f"cannot read {file}: {error}") from error
        return status
