"""What forked workers inherit from the caller: objects with finalizers, open files and log buffers.

A worker has a copy of each of these. It must not free a copy, since the finalizer could delete
something of the caller's, such as a temporary folder. It must not write again what the caller had
buffered. And what an env adds to an inherited buffer must still be written.
"""

import contextlib
import gc
import io
import os
import stat
import threading
import time
from logging.handlers import BufferingHandler
from typing import Any

import psutil

from shmvec.native.heap import objects_with_finalizers
from shmvec.system.segment import Descriptor
from shmvec.system.stdlib import log_handlers, watched_by_finalize

# Emptying a buffer into the null device takes this long only if the file's lock is stuck.
_LOCKED_SECONDS = 1.0


class Inheritance:
    """Keeps the caller's objects alive in forked processes, and empties the copied buffers."""

    def __init__(self) -> None:
        self.buffers: list[Any] = []  # the log handlers and files that a worker flushes at its end
        self._kept: list[Any] = []

    def before_fork(self) -> None:
        """Runs in the caller. Finds the objects to keep alive, and flushes the caller's files.

        The flush puts what the caller has written so far before what the envs write.
        """
        for file in self._find():
            with contextlib.suppress(Exception):  # the caller's own next write or flush will raise
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # flushing a pipe could block
                    file.flush()

    def after_fork(self) -> None:
        """Runs in the guard, which all workers descend from. Empties its copy of each buffer."""
        # The search is made here if `before_fork` has not run, or if it has missed objects because
        # they were frozen.
        if not self._kept or gc.get_freeze_count():
            gc.unfreeze()
            self._find()
        gc.freeze()  # collecting the caller's objects would write to their pages, and so copy them
        handlers = [each for each in log_handlers() if isinstance(each, BufferingHandler)]
        for handler in handlers:
            handler.buffer = []
        flushed = [each for each in handlers if getattr(each, "flushOnClose", True)]
        self.buffers = [*flushed, *filter(_empty, self.buffers)]

    def _find(self) -> list[Any]:
        # Descriptors are not kept alive. Those of other engines must be closed here, or their
        # memory would outlive those engines.
        found = objects_with_finalizers(also=threading.local)
        found = [each for each in found if Descriptor not in type(each).__mro__]
        self._kept += [found, watched_by_finalize(), _data_of_threads(found)]
        self.buffers = list(filter(_is_buffered_output, found))
        return self.buffers


def _data_of_threads(found: list[Any]) -> list[Any]:
    """Returns the data that each `threading.local` holds, so that it can be kept alive.

    In a forked process, Python frees the data of all other threads. Freeing it can wait forever for
    a thread that is gone, as it does for PyAV's converter.
    """
    locals_ = [each for each in found if issubclass(type(each), threading.local)]
    return [list(each.values()) for each in gc.get_referents(*locals_) if type(each) is dict]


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
