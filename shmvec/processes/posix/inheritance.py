"""What forked workers inherit from the caller: objects with finalizers, open files and log buffers.

A worker has a copy of each. It must not free one, which could delete the caller's temporary folder.
It must not write again what the caller had buffered. And what an env adds to a buffer must arrive.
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

_LOCKED_SECONDS = 1.0  # emptying a buffer into the null device takes this long only if it hangs


class Inheritance:
    def __init__(self) -> None:
        self.buffers: list[Any] = []  # the log handlers and files that a worker flushes at its end
        self._kept: list[Any] = []

    def before_fork(self) -> None:
        """In the caller. What it has written to a file so far comes before what the envs write."""
        for file in self._find():
            with contextlib.suppress(Exception):  # the caller will meet that error by itself
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # a full pipe would block
                    file.flush()

    def after_fork(self) -> None:
        """In the process that all workers descend from. It empties its copy of each buffer."""
        if not self._kept or gc.get_freeze_count():  # frozen objects are hidden from the search
            gc.unfreeze()
            self._find()
        gc.freeze()  # collecting the caller's objects would copy their pages
        handlers = [each for each in log_handlers() if isinstance(each, BufferingHandler)]
        for handler in handlers:
            handler.buffer = []
        flushed = [each for each in handlers if getattr(each, "flushOnClose", True)]
        self.buffers = [*flushed, *filter(_empty, self.buffers)]

    def _find(self) -> list[Any]:
        # Other engines' descriptors are to be closed, or their memory would outlive them.
        found = objects_with_finalizers(also=threading.local)
        found = [each for each in found if Descriptor not in type(each).__mro__]
        self._kept += [found, watched_by_finalize(), _data_of_threads(found)]
        self.buffers = list(filter(_is_buffered_output, found))
        return self.buffers


def _data_of_threads(found: list[Any]) -> list[Any]:
    """What each `threading.local` holds. In a forked process, Python frees that of other threads.

    Freeing it can wait forever for a thread that is gone, as it does for PyAV's converter.
    """
    locals_ = [each for each in found if issubclass(type(each), threading.local)]
    return [list(each.values()) for each in gc.get_referents(*locals_) if type(each) is dict]


def _is_buffered_output(file: Any) -> bool:
    """Whether `open` has made it for writing. The standard streams are flushed elsewhere."""
    with contextlib.suppress(ValueError):  # closed or detached
        binary = file.buffer if type(file) is io.TextIOWrapper else file
        if type(binary) in (io.BufferedWriter, io.BufferedRandom):
            return type(binary.raw) is io.FileIO and binary.fileno() > 2
    return False


def _empty(file: Any) -> bool:
    """Drops what the file has buffered, by flushing it into the null device. Returns whether.

    It fails if another thread of the caller was writing at the fork: the file's lock then stays
    taken forever. So the flush runs on a thread, which can be left behind.
    """
    emptied = threading.Event()

    def flush() -> None:
        with contextlib.suppress(Exception):
            file.flush()
            if type(file) is io.TextIOWrapper:  # so that no worker writes into another's line
                file.reconfigure(line_buffering=True)
            emptied.set()

    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:  # it is closed
        number = file.fileno()
        stack.callback(os.close, original := os.dup(number))
        stack.callback(os.dup2, original, number, os.get_inheritable(number))
        stack.callback(os.close, null := os.open(os.devnull, os.O_RDWR))
        os.dup2(null, number)
        threads = (process := psutil.Process()).num_threads()
        thread = threading.Thread(target=flush, daemon=True)
        thread.start()
        # Until the thread is really gone, which is later than `join` returns. A fork before that
        # could copy a lock of the memory allocator's that the thread holds.
        deadline = time.monotonic() + _LOCKED_SECONDS
        while process.num_threads() > threads and time.monotonic() < deadline:
            time.sleep(0.0002)
    return emptied.is_set()
