"""Lets an env and its copies append to the same files, without tearing each other's records.

A record may take several writes, as a pickle or a long line does. So from a write on, a process
holds a lock until it has ended a line of text, or until the env's call ends.
"""

import builtins
import contextlib
import fcntl
import io
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from shmvec.errors import SnapshotError
from shmvec.native.syscalls import open_memfd
from shmvec.processes.closing import flush
from shmvec.processes.posix.snapshots.files import FOR_SCRATCH, name_of
from shmvec.system.segment import Descriptor

_PATIENCE = 10.0  # the seconds after which the lock's holder counts as stuck


class SharedLogs:
    """Is made at an env's first snapshot, and also takes the files that `open` opens to append."""

    def __init__(self) -> None:
        self._lock = Descriptor(open_memfd(b"shmvec-logs"))
        self._layers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unfinished: set[int] = set()  # the descriptors for which the lock is held
        self._plain_open = builtins.open
        vars(builtins)["open"] = vars(io)["open"] = self._open
        self.become_own()

    def become_own(self) -> None:
        """Only the thread that runs the env takes the lock, since only its calls have an end."""
        self._owner = os.getpid(), threading.get_ident()

    def add(self, number: int, layers: Iterable[Any]) -> None:
        """Takes the descriptor `number`, and the Python files that write to it."""
        flags = fcntl.fcntl(number, fcntl.F_GETFL)
        fcntl.fcntl(number, fcntl.F_SETFL, flags | os.O_APPEND)
        self._layers.update(layers := list(layers))
        is_text = any(isinstance(each, io.TextIOBase) for each in layers)
        for raw in (each for each in layers if type(each) is io.FileIO):
            fileno = partial(_fileno, weakref.ref(raw), number)  # a cycle would keep the file open
            vars(raw)["write"] = partial(self._write, fileno, is_text)
            vars(raw).setdefault("seek", partial(_seek, fileno, flags))

    def end_call(self) -> None:
        if self._unfinished:
            flush(list(self._layers))
            self._unfinished.clear()
            fcntl.lockf(self._lock.number, fcntl.LOCK_UN)

    def _open(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        opened = self._plain_open(file, mode, *arguments, **options)
        if "a" in mode:
            buffer = getattr(opened, "buffer", opened)
            self.add(opened.fileno(), {opened, buffer, getattr(buffer, "raw", buffer)})
        return opened

    def _write(self, fileno: Callable[[], int], is_text: bool, data: Any) -> int:
        number = fileno()
        if self._owner != (os.getpid(), threading.get_ident()):
            return os.write(number, data)
        if not self._unfinished:
            self._take_lock()
        self._unfinished.add(number)
        count = os.write(number, data)
        if is_text and data[count - 1 : count] == b"\n":
            self._unfinished.discard(number)
            if not self._unfinished:
                fcntl.lockf(self._lock.number, fcntl.LOCK_UN)
        return count

    def _take_lock(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError, PermissionError):
                return fcntl.lockf(self._lock.number, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.0001)


def _fileno(raw: Callable[[], io.FileIO | None], number: int) -> int:
    """The garbage collector clears weak references before a buffer gets its last flush."""
    return number if (file := raw()) is None else file.fileno()


def _seek(fileno: Callable[[], int], flags: int, offset: int, whence: int = 0) -> int:
    """Goes back in a log only if it is this process's alone. It then gets its own `flags` back."""
    here = os.lseek(number := fileno(), 0, os.SEEK_CUR)
    if offset < (here if whence == os.SEEK_SET else 0):
        if os.fstat(number).st_nlink:
            try:
                os.close(os.open(name_of(number), os.O_WRONLY))  # which the keeper judges
            except PermissionError:
                raise SnapshotError(
                    f"this env and its copies all add to {name_of(number)}, so none of them can go "
                    f"back in it. {FOR_SCRATCH}"
                ) from None
        fcntl.fcntl(number, fcntl.F_SETFL, flags)
    return os.lseek(number, offset, whence)
