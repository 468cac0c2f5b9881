"""Lets an env and its copies append to the same files, without tearing each other's records.

A record may take several writes, as a pickle or a long line does. So from a write on, a process
holds a lock until it has ended a line of text, or until the env's call ends.

A log may be open to read as well. It has the others' records too, so each read and each step back
in it is judged by the keeper, through an `open` that serves nothing else.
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

# Tells the keeper that an `open` comes from here. The flag means nothing to a regular file.
READS_ARE_JUDGED = os.O_NOCTTY
_OPTIONS_OF_OPEN = "buffering", "encoding", "errors", "newline", "closefd", "opener"
_PATIENCE = 30.0  # the seconds after which the lock's holder counts as stuck


class SharedLogs:
    """Is made at an env's first snapshot, and also takes the files that `open` opens to append."""

    def __init__(self) -> None:
        self._lock = Descriptor(open_memfd(b"shmvec-logs"))
        self._layers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unfinished: set[int] = set()  # the descriptors for which the lock is held
        self._refusal: str | None = None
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
            reference = weakref.ref(raw)  # a cycle would keep the file open
            fileno = partial(_fileno, reference, number)
            vars(raw)["write"] = partial(self._write, fileno, is_text)
            vars(raw).setdefault("seek", partial(_seek, fileno, flags))
            for read in io.FileIO.read, io.FileIO.readall, io.FileIO.readinto:
                vars(raw)[read.__name__] = partial(_read, reference, read)

    def end_call(self) -> str | None:
        """Gives up the lock. Returns why a write has failed, which the env may have ignored."""
        if self._unfinished:
            flush(list(self._layers))
            self._unfinished.clear()
            fcntl.lockf(self._lock.number, fcntl.LOCK_UN)
        refusal, self._refusal = self._refusal, None
        return refusal

    def _open(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if "a" not in mode:
            return self._plain_open(file, mode, *arguments, **options)
        options |= zip(_OPTIONS_OF_OPEN, arguments, strict=False)
        options["opener"] = partial(_mark, options.get("opener") or partial(os.open, mode=0o666))
        opened = self._plain_open(file, mode, **options)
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
        self._refusal = (
            f"this env could not write to its log for {_PATIENCE:g} s, since its original or a "
            "copy was in the middle of a record. Write whole lines of text, which need not wait"
        )
        raise SnapshotError(self._refusal)


def _mark(opener: Callable[[Any, int], int], name: Any, flags: int) -> int:
    return opener(name, flags | READS_ARE_JUDGED)


def _fileno(raw: Callable[[], io.FileIO | None], number: int) -> int:
    """The garbage collector clears weak references before a buffer gets its last flush."""
    return number if (file := raw()) is None else file.fileno()


def _seek(fileno: Callable[[], int], flags: int, offset: int, whence: int = 0) -> int:
    """Goes back in a log only if it is this process's alone. It then gets its own `flags` back."""
    here = os.lseek(number := fileno(), 0, os.SEEK_CUR)
    if offset < (here if whence == os.SEEK_SET else 0):
        _ask_keeper(number, os.O_WRONLY, "go back in")
        fcntl.fcntl(number, fcntl.F_SETFL, flags)
    return os.lseek(number, offset, whence)


def _read(raw: Callable[[], Any], read: Callable[..., Any], *arguments: Any) -> Any:
    if (file := raw()).readable():
        _ask_keeper(file.fileno(), os.O_RDONLY, "read")
    return read(file, *arguments)


def _ask_keeper(number: int, access: int, deed: str) -> None:
    if os.fstat(number).st_nlink:
        try:
            os.close(os.open(name_of(number), access | os.O_NONBLOCK))
        except PermissionError:
            raise SnapshotError(
                f"this env and its copies all add to {name_of(number)}, so none of them can {deed} "
                f"it. {FOR_SCRATCH}"
            ) from None
