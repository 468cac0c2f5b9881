"""Records episodes as Parquet datasets, which shmvec, RLlib and Minari read.

It needs the extra `[record]`. docs/reference/formats.md describes the files.
"""

from shmvec.errors import needs_extra

with needs_extra("record"):
    from shmvec.recording.dataset import Dataset
    from shmvec.recording.export import to_minari
    from shmvec.recording.header import RecordingError
    from shmvec.recording.reader import Episode, read_episodes
    from shmvec.recording.recorder import Recorder

__all__ = ["Dataset", "Episode", "Recorder", "RecordingError", "read_episodes", "to_minari"]
