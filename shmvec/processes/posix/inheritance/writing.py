"""Lets envs write to the caller's open files and log handlers, as far as that is safe.

A worker must not write again what the caller had buffered, and what an env adds to an inherited
buffer must still be written. A compressed stream can have only one writer, since each piece depends
on all before it. So a worker's copy of one is cut off from its file, and writes to it are reported.
"""

import contextlib
import io
import os
import stat
import sys
import threading
import time
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from typing import Any, NoReturn

import psutil

from shmvec.processes.closing import flush
from shmvec.system.stdlib import log_handlers

# Emptying a buffer into the null device takes this long only if the file's lock is stuck.
_LOCKED_SECONDS = 1.0
_COMPRESSORS = {
    "gzip": "GzipFile",
    "bz2": "BZ2File",
    "lzma": "LZMAFile",
    "compression.zstd": "ZstdFile",
    "lz4.frame": "LZ4FrameFile",
}
_ONE_WRITER = "A compressed file cannot have several writers, so open one in each factory"


def flush_before_fork(found: list[Any]) -> None:
    """Puts what the caller has written so far before what the envs will write."""
    for file in filter(_is_buffered_output, found):
        with contextlib.suppress(Exception):  # the caller's own next write or flush will raise
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # flushing a pipe could block
                file.flush()


def compressed_outputs(found: list[Any]) -> list[Any]:
    streams = (each for kind in _COMPRESSORS.items() for each in _instances(found, *kind))
    return list(filter(_is_writable, streams))


class Outputs:
    """Is made in the guard, where it empties the copy of each buffer among the objects `found`."""

    def __init__(self, found: list[Any]) -> None:
        handlers = [each for each in log_handlers() if isinstance(each, BufferingHandler)]
        for handler in handlers:
            handler.buffer = []
        self._handlers = [each for each in handlers if getattr(each, "flushOnClose", True)]
        self._files = list(filter(_empty, filter(_is_buffered_output, found)))
        texts = list(_instances(found, "io", "TextIOWrapper"))
        self._streams = [_CutOff(each, texts) for each in compressed_outputs(found)]
        for archive in _instances(found, "zipfile", "ZipFile"):
            if archive.mode != "r":
                vars(archive).update(open=_refuse_archive, close=_nothing)

    def finish(self) -> list[str]:
        """Writes what the envs have left in the buffers. Returns what could not be written."""
        flush([*self._handlers, *self._files])
        return [each.complaint for each in self._streams if each.has_lost_data()]


class _CutOff:
    """A copy of a compressed stream, whose file has been replaced with one that keeps nothing."""

    def __init__(self, stream: Any, texts: list[Any]) -> None:
        files = {name: each for name, each in vars(stream).items() if isinstance(each, io.IOBase)}
        names = (getattr(each, "name", None) for each in files.values())
        self.complaint = (
            f"what an env wrote to {next(filter(None, names), 'a compressed stream')} is not in "
            f"it. {_ONE_WRITER}"
        )
        self._stream, self._files = stream, files  # the files must not be freed
        self._texts = [each for each in texts if _buffer_of(each) is stream]
        self._is_reported = False
        self._nowhere = _Nowhere()
        vars(stream).update(dict.fromkeys(files, self._nowhere), write=len)
        vars(stream).update(flush=_nothing, close=_nothing)
        for text in self._texts:  # these hold lines of the caller's, which must not be reported
            with contextlib.suppress(Exception):
                text.reconfigure(write_through=True)
        self._position = self._tell()
        vars(stream).update(write=self._write)

    def has_lost_data(self) -> bool:
        # The position moves if an env has the stream's own `write`, from before the fork.
        return self._is_reported or self._tell() != self._position

    def _write(self, data: Any) -> int:
        if (size := memoryview(data).nbytes) and not self._is_reported:
            self._is_reported = True
            print(f"shmvec: {self.complaint}", file=sys.__stderr__, flush=True)
        return size

    def _tell(self) -> tuple[int, int] | None:
        # From Python 3.12, gzip writes into a buffer, and its own position does not count that.
        with contextlib.suppress(Exception):
            return self._stream.tell(), self._nowhere.tell()
        return None


class _Nowhere(io.RawIOBase):
    def write(self, data: Any) -> int:
        self._size = self.tell() + (size := memoryview(data).nbytes)
        return size

    def tell(self) -> int:
        return getattr(self, "_size", 0)

    def close(self) -> None:
        pass  # after gc.unfreeze(), a worker takes this for a file of its env's, and closes it


def _nothing(*_: Any) -> None:
    pass


def _refuse_archive(*_: Any, **__: Any) -> NoReturn:
    raise OSError(f"this zip file is open for writing in your own process. {_ONE_WRITER}")


def _instances(found: list[Any], module: str, name: str) -> Iterator[Any]:
    kind = getattr(sys.modules.get(module), name, ())
    return (each for each in found if issubclass(type(each), kind))


def _is_writable(stream: Any) -> bool:
    with contextlib.suppress(Exception):  # the stream is closed, or was never opened
        return stream.writable() and not stream.closed
    return False


def _buffer_of(text: Any) -> Any:
    with contextlib.suppress(ValueError):  # it is detached
        return text.buffer


def _is_buffered_output(file: Any) -> bool:
    """Whether `file` is a buffered file that `open` has made for writing.

    The standard streams do not count, because they are flushed elsewhere.
    """
    with contextlib.suppress(ValueError):  # the file is closed or detached
        binary = file.buffer if type(file) is io.TextIOWrapper else file
        if type(binary) in (io.BufferedWriter, io.BufferedRandom):
            return type(binary.raw) is io.FileIO and binary.fileno() > 2
    return False


def _empty(file: Any) -> bool:
    """Drops what the file has buffered, by flushing it into the null device. True if that worked.

    The flush hangs if another thread of the caller was writing at the fork, because the file's lock
    then stays taken forever. So the flush runs on a thread, which can be left behind.
    """
    emptied = threading.Event()

    def flush() -> None:
        with contextlib.suppress(Exception):
            file.flush()
            if type(file) is io.TextIOWrapper:  # so that no worker writes into another's line
                file.reconfigure(line_buffering=True)
            emptied.set()

    # An OSError or a ValueError here means that the file is closed.
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
        number = file.fileno()
        stack.callback(os.close, original := os.dup(number))
        stack.callback(os.dup2, original, number, os.get_inheritable(number))
        stack.callback(os.close, null := os.open(os.devnull, os.O_RDWR))
        os.dup2(null, number)
        threads = (process := psutil.Process()).num_threads()
        thread = threading.Thread(target=flush, daemon=True)
        thread.start()
        # Wait until the thread is really gone, which is later than `join` would return. A fork
        # before then could copy a lock of the memory allocator while the thread holds it.
        deadline = time.monotonic() + _LOCKED_SECONDS
        while process.num_threads() > threads and time.monotonic() < deadline:
            time.sleep(0.0002)
    return emptied.is_set()
