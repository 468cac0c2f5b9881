"""Lets an env and its copies append to the same files, without tearing each other's records.

A record may take several writes, as a pickle or a table does. So from a write on, it is that
process's *turn*, until it flushes whole lines of text, closes the file, or ends the env's call.

Rows that the env holds in its own memory are part of its state, so each copy writes them. Dropping
the repeats is no option: they may be the first steps of an episode that each copy logs as a whole.

A log may be open to read as well. It has the others' records too, so each read and each step back
in it is judged by the keeper, through an `open` that serves nothing else.
"""

import builtins
import contextlib
import fcntl
import io
import os
import stat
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
from shmvec.system.stdlib import replace_open

# Tells the keeper that an `open` comes from here. The flag means nothing to a regular file.
READS_ARE_JUDGED = os.O_NOCTTY
_OPTIONS_OF_OPEN = "buffering", "encoding", "errors", "newline", "closefd", "opener"
_PATIENCE = 30.0  # the seconds after which the process whose turn it is counts as stuck
# How gzip, bzip2, xz, Zstandard and LZ4 start a stream.
_STREAM_STARTS = b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18"


class SharedLogs:
    """Is made at an env's first snapshot, and also takes the files that `open` opens to append.

    One lock serves all logs, since two envs could each wait for the other's if there were more.
    """

    def __init__(self) -> None:
        self._lock = Descriptor(open_memfd(b"shmvec-logs"))
        self._unfinished: set[_Log] = set()  # the logs for which the lock is held
        self._refusal: str | None = None
        self._plain_open = builtins.open
        replace_open(self._open)
        self.become_own()

    def become_own(self) -> None:
        """Only the thread that runs the env takes turns, since only its calls have an end."""
        self._owner = os.getpid(), threading.get_ident()

    def add(self, number: int, layers: Iterable[Any]) -> None:
        """Takes the descriptor `number`, and the Python files that write to it."""
        flags, layers = fcntl.fcntl(number, fcntl.F_GETFL), list(layers)
        fcntl.fcntl(number, fcntl.F_SETFL, flags | os.O_APPEND)
        for raw in layers:
            if type(raw) is io.FileIO and "write" not in vars(raw):
                _Log(self, raw, layers, flags)

    def end_call(self) -> str | None:
        """Ends the turn. Returns why a write was refused, which the env may have ignored."""
        for log in list(self._unfinished):
            try:
                log.finish()
            except SnapshotError as error:
                self._refusal = str(error)
            self.end_turn(log)
        refusal, self._refusal = self._refusal, None
        return refusal

    def take_turn(self, log: "_Log") -> None:
        if self._is_owner():
            if not self._unfinished:
                self._take_lock()
            self._unfinished.add(log)

    def end_turn(self, log: "_Log") -> None:
        if log in self._unfinished and self._is_owner():
            self._unfinished.remove(log)
            if not self._unfinished:
                fcntl.lockf(self._lock.number, fcntl.LOCK_UN)

    def _is_owner(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    def _open(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if "a" not in mode:
            return self._plain_open(file, mode, *arguments, **options)
        options |= zip(_OPTIONS_OF_OPEN, arguments, strict=False)
        options["opener"] = partial(_mark, options.get("opener") or partial(os.open, mode=0o666))
        opened = self._plain_open(file, mode, **options)
        if stat.S_ISREG(os.fstat(number := opened.fileno()).st_mode):
            buffer = getattr(opened, "buffer", opened)
            self.add(number, {opened, buffer, getattr(buffer, "raw", buffer)})
        return opened

    def _take_lock(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError, PermissionError):
                return fcntl.lockf(self._lock.number, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.0001)
        self._refusal = (
            f"this env could not write to its log for {_PATIENCE:g} s, since its original or a "
            "copy was in the middle of a record. Flush whole lines of text, or close the file"
        )
        raise SnapshotError(self._refusal)


def _mark(opener: Callable[[Any, int], int], name: Any, flags: int) -> int:
    return opener(name, flags | READS_ARE_JUDGED)


class _Log:
    """Puts its methods in place of a Python file's. `flags` are those that the file came with.

    It refers to the file only weakly, since a cycle would keep a dropped file open.
    """

    def __init__(self, logs: SharedLogs, raw: io.FileIO, layers: list[Any], flags: int) -> None:
        self._logs, self._flags, self._last_number = logs, flags, raw.fileno()
        self._raw: Callable[[], Any] = weakref.ref(raw)
        self._layers = weakref.WeakSet(each for each in layers if each is not raw)
        self._starts_stream = self._ends_line = False
        vars(raw).update(write=self._write, seek=self._seek)
        if raw.readable():
            for read in io.FileIO.read, io.FileIO.readall, io.FileIO.readinto:
                vars(raw)[read.__name__] = partial(self._read, read)
        else:
            vars(raw)["tell"] = self._tell
        if self._layers:
            vars(raw)["flush"] = partial(logs.end_turn, self)  # a buffer calls it only to close
        texts = [each for each in layers if isinstance(each, io.TextIOWrapper)]
        if not texts:
            vars(raw)["fileno"] = self._lend_descriptor
        # The text layer has a buffer too. With the one below it left empty, a flush can be told
        # from an overflow, which may come in the middle of a record.
        for buffer in (each.buffer for each in texts if type(each.buffer) is io.BufferedWriter):
            vars(buffer).update(write=self._write_text, flush=self._flush_text)

    def finish(self) -> None:
        """Completes the present record. A compressed stream that stays open needs its own file."""
        flush(list(self._layers))
        if self._starts_stream and (raw := self._raw()) and not raw.closed:
            self._starts_stream = False
            self._ask_keeper(os.O_WRONLY, "keep a compressed stream open in")
            # The keeper refuses others a file that is open without this flag.
            fcntl.fcntl(self._number(), fcntl.F_SETFL, self._flags & ~os.O_APPEND)

    def _number(self) -> int:
        """The garbage collector clears weak references before a buffer gets its last flush."""
        return self._last_number if (raw := self._raw()) is None else io.FileIO.fileno(raw)

    def _lend_descriptor(self) -> int:
        """Whoever asks may write without Python, as `ndarray.tofile` does."""
        number = self._number()
        self._logs.take_turn(self)
        return number

    def _write(self, data: Any) -> int:
        self._starts_stream |= bytes(data).startswith(_STREAM_STARTS)
        return os.write(self._lend_descriptor(), data)

    def _write_text(self, data: Any) -> int:
        rest = whole = bytes(data)
        while rest:
            self._ends_line = rest.endswith(b"\n")
            rest = rest[os.write(self._lend_descriptor(), rest) :]
        return len(whole)

    def _flush_text(self) -> None:
        if self._ends_line:
            self._logs.end_turn(self)

    def _tell(self) -> int:
        """Returns where the next record will be, which an env may note in an index."""
        appends = fcntl.fcntl(number := self._lend_descriptor(), fcntl.F_GETFL) & os.O_APPEND
        return os.lseek(number, 0, os.SEEK_END if appends else os.SEEK_CUR)

    def _seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Goes back only in a log that is this process's alone, which then gets its own flags."""
        here = os.lseek(number := self._number(), 0, os.SEEK_CUR)
        if offset < (here if whence == os.SEEK_SET else 0):
            self._ask_keeper(os.O_WRONLY, "go back in")
            fcntl.fcntl(number, fcntl.F_SETFL, self._flags)
        return os.lseek(number, offset, whence)

    def _read(self, read: Callable[..., Any], *arguments: Any) -> Any:
        self._ask_keeper(os.O_RDONLY, "read")
        return read(self._raw(), *arguments)

    def _ask_keeper(self, access: int, deed: str) -> None:
        if os.fstat(number := self._number()).st_nlink:
            try:
                os.close(os.open(name_of(number), access))
            except PermissionError:
                raise SnapshotError(
                    f"this env and its copies all add to {name_of(number)}, so none of them can "
                    f"{deed} it. {FOR_SCRATCH}"
                ) from None
