"""The background thread that turns chunks into files."""

import os
import queue
import threading
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from shmvec.recording.chunks import Chunk, Cutter
from shmvec.recording.files import FileSeries
from shmvec.recording.header import Header
from shmvec.recording.pieces import Piece
from shmvec.system.limits import naming_limits

_CHUNKS = 3  # being filled, queued or written; beyond that, the caller waits
_CHUNK_BYTES = 8 << 20
_CHUNK_ROWS = 8192
_GROUP_BYTES = 1 << 20  # a larger piece has a row group to itself, so it can be read alone


class ChunkWriter:
    """The caller adds frames to `chunk()`."""

    def __init__(self, files: FileSeries, header: Header, envs: int) -> None:
        # This has pyarrow import pandas, if that is installed. At exit it would be too late.
        pa.array([""])
        self._frames = max(2, min(_CHUNK_BYTES // (header.step_nbytes * envs), _CHUNK_ROWS // envs))
        self._new_chunk = lambda: Chunk(*header.trees, self._frames, envs)
        self._files = files
        self._cutter = Cutter(header.run, envs)
        self._layout = header.codec
        self._error: Exception | None = None
        self._reported = False
        self._pid = os.getpid()
        self._chunk = self._new_chunk()
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._progress = threading.Condition()
        self._sent = self._written = 0
        self._thread = threading.Thread(target=self._run, name="shmvec-recorder", daemon=True)
        with naming_limits("start the recorder's thread"):
            self._thread.start()

    def chunk(self) -> Chunk:
        """One with room for another frame."""
        if self._chunk.size == self._frames or self._chunk.notes_nbytes > _CHUNK_BYTES:
            self._await(self._sent - _CHUNKS + 2)
            self._send(None)
        return self._chunk

    def check(self) -> None:
        """Raises what has stopped the thread, if anything has."""
        if self._error is not None:
            self._reported = True
            raise self._error

    def flush(self) -> None:
        """Returns when every episode that has ended is in a finished file."""
        self._send("flush")
        self._await(self._sent)
        self.check()

    def close(self) -> None:
        if self._pid == os.getpid() and self._thread.is_alive():
            self._send("close")
            if threading.current_thread() is not self._thread:  # it may run the garbage collector
                self._thread.join()
            if not self._reported:
                self.check()

    def _send(self, then: str | None) -> None:
        chunk, self._chunk = self._chunk, self._new_chunk()
        self._jobs.put((chunk, then))
        self._sent += 1

    def _await(self, written: int) -> None:
        with self._progress:
            self._progress.wait_for(lambda: self._written >= written)

    def _run(self) -> None:
        then = None
        while then != "close":
            chunk, then = self._jobs.get()
            try:
                if self._error is None:
                    self._do(chunk, then)
            except Exception as error:
                self._files.abandon_file()
                self._error = error
            with self._progress:
                self._written += 1
                self._progress.notify()

    def _do(self, chunk: Chunk, then: str | None) -> None:
        with naming_limits("write the recording"):
            self._write(self._cutter.cut(chunk))
            if then == "close" or (then == "flush" and self._layout.WRITES_EACH_STEP):
                self._write(self._cutter.release(final=then == "close"))
            if then is not None:
                self._files.finish_file()

    def _write(self, pieces: Iterable[Piece]) -> None:
        group: list[Piece] = []
        room = _GROUP_BYTES
        for piece in self._layout.gather(pieces):
            if (nbytes := piece.nbytes) > room and group:
                self._files.append(group)
                group, room = [], _GROUP_BYTES
            group.append(piece)
            room -= nbytes
        if group:
            self._files.append(group)
