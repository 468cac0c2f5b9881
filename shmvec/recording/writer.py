"""The background thread that turns chunks into files.

Ctrl-C can end the caller's code between any two bytecodes. So the two threads share no count and
no lock. The caller only ever adds: a frame to a chunk, a chunk to the chain, a request to the
queue. Each of those is one step, and the thread finds out by itself how much there is to write.
"""

import os
import queue
import threading
import time
import traceback
from collections.abc import Iterable
from functools import partial

import pyarrow as pa

from shmvec.recording.chunks import Chunk, Cutter
from shmvec.recording.files import GROUP_BYTES, FileSeries
from shmvec.recording.header import Header
from shmvec.recording.pieces import Piece
from shmvec.recording.storable import Leaves
from shmvec.system.endings import exit_with_failure
from shmvec.system.limits import naming_limits

# The time between saves. A kill loses the steps of this many seconds, and those that the thread had
# yet to write. The manual promises at most 10 s in all.
SAVE_SECONDS = 3.0

_CHUNK_BYTES = 8 << 20
_CHUNK_ROWS = 8192
# Cutting a chunk takes some time for each env, however few steps the env has in it. So with more
# than _FEW_ENVS envs, a chunk grows instead of getting fewer frames. It may then exceed
# _CHUNK_BYTES, up to _BYTES_PER_ENV for each env.
_FEW_ENVS, _BYTES_PER_ENV = 16, 16 << 10


class _Request:
    """Asks the thread to write all frames so far, and `then` to "save", "flush" or "close"."""

    def __init__(self, then: str | None) -> None:
        self.then = then
        self.done = False  # only this flag says that it is done; `bell` just ends a wait early
        self.bell = threading.Lock()
        self.bell.acquire()


class ChunkWriter:
    """Owns the chunks and the thread that writes them.

    The caller adds frames to `chunk()`. The thread saves them every few seconds, without being
    asked.
    """

    def __init__(self, files: FileSeries, header: Header, envs: int) -> None:
        # This call makes pyarrow import pandas, if that is installed. The first write may only come
        # at exit, when it is too late for that import.
        pa.array([""])
        self._chunk_bytes = max(_CHUNK_BYTES, envs * _BYTES_PER_ENV)
        fitting = self._chunk_bytes // (header.step_nbytes * envs)
        self._frames = max(2, min(fitting, _CHUNK_ROWS // min(envs, _FEW_ENVS)))
        self._new_chunk = partial(Chunk, *header.trees, self._frames, envs)
        self._files = files
        self._cutter = Cutter(header.run, envs)
        self._layout = header.codec
        self._error: Exception | None = None
        self._reported = False
        self._pid = os.getpid()
        self._requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._backlog: _Request | None = None  # the request to write the last full chunk
        self._filling = self._cutting = self._new_chunk(None)
        self._cut_frames = 0
        self.closing = self._stopped = False
        self._thread = threading.Thread(target=self._run, name="shmvec-recorder", daemon=True)
        with naming_limits("start the recorder's thread"):
            self._thread.start()

    def chunk(self, actions: Leaves | None = None) -> Chunk:
        """A chunk with room for a frame with these actions. Waits if the thread lags behind."""
        while self._filling.next is not None:  # Ctrl-C came between the two assignments below
            self._filling = self._filling.next
        chunk = self._filling
        dtypes = chunk.action_dtypes if actions is None else chunk.dtypes_to_hold(actions)
        full = chunk.size == self._frames or chunk.notes_nbytes > self._chunk_bytes
        if full or dtypes != chunk.action_dtypes:
            if self._backlog is not None:
                self._await(self._backlog)
            chunk.next = self._filling = self._new_chunk(dtypes)
            self._backlog = self._ask(None)
        return self._filling

    def check(self) -> None:
        """Raises the error that has stopped the thread from writing, if there is one."""
        if self._error is not None:
            self._reported = True
            raise self._error

    def flush(self) -> None:
        """Returns when every episode that has ended is in a finished file."""
        self._await(self._ask("flush"))
        self.check()

    def close(self) -> None:
        """Writes the remaining frames, and ends the thread. It is safe to call this again.

        An interrupt, such as Ctrl-C, is raised only once everything is written.
        """
        interrupt = None
        while self._pid == os.getpid() and not self._stopped:
            try:
                self.closing, request = True, self._ask("close")
                # The garbage collector may call this on the thread, which cannot await itself.
                if threading.current_thread() is self._thread:
                    return
                self._await(request)
                self._thread.join()
            except (KeyboardInterrupt, SystemExit) as error:
                # SystemExit may come from a signal's handler.
                interrupt = error
        if self._pid == os.getpid() and not self._reported:
            self.check()
        if interrupt is not None:
            raise interrupt

    def close_unasked(self) -> None:
        """Closes the writer at exit, or when the recorder is garbage collected.

        Nobody is there to catch an error, so it is printed, and makes the exit code 1.
        """
        try:
            self.close()
        except Exception:
            exit_with_failure()
            traceback.print_exc()

    def _ask(self, then: str | None) -> _Request:
        self._requests.put(request := _Request(then))
        return request

    def _await(self, request: _Request) -> None:
        while not (request.done or self._stopped):
            if self._pid != os.getpid():
                raise RuntimeError("a recorder cannot be used in a forked process")
            request.bell.acquire(timeout=0.1)

    def _run(self) -> None:
        due = time.monotonic() + SAVE_SECONDS
        while not self._stopped:
            try:
                request = self._requests.get(timeout=max(0, due - time.monotonic()))
            except queue.Empty:
                request = _Request(None)
            then = request.then or ("save" if time.monotonic() >= due else None)
            try:
                if self._error is None:
                    with self._files.naming_errors():
                        self._do(then)
            except Exception as error:
                self._files.abandon_file()
                self._error = error
            if then is not None:
                due = time.monotonic() + SAVE_SECONDS
            self._stopped, request.done = then == "close", True
            request.bell.release()

    def _do(self, then: str | None) -> None:
        self._cut(everything=then is not None)
        if then == "close" or (then is not None and self._layout.WRITES_EACH_STEP):
            self._write(self._cutter.release(final=then == "close"))
        if then == "save":
            self._files.save()
        elif then == "flush":
            self._files.finish_file()
        elif then == "close":
            self._files.close()

    def _cut(self, everything: bool) -> None:
        """Writes the full chunks and, with `everything`, the frames of the one being filled."""
        last = self._cutting
        while last.next is not None:
            last = last.next
        while self._cutting is not last and (following := self._cutting.next):
            self._cut_new_frames()
            self._cutting, self._cut_frames = following, 0
        if everything:
            self._cut_new_frames()

    def _cut_new_frames(self) -> None:
        start, self._cut_frames = self._cut_frames, self._cutting.size
        if start < self._cut_frames:
            self._write(self._cutter.cut(self._cutting, start, self._cut_frames))

    def _write(self, pieces: Iterable[Piece]) -> None:
        group: list[Piece] = []
        room = GROUP_BYTES
        for piece in self._layout.gather(pieces):
            if (nbytes := piece.nbytes) > room and group:
                self._files.append(group)
                group, room = [], GROUP_BYTES
            group.append(piece)
            room -= nbytes
        if group:
            self._files.append(group)
