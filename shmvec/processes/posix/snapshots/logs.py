"""Lets an env and its copies append to the same files, without tearing each other's records.

A record may take several writes, as a pickle or a table does. So from a write on, it is that
process's turn, until it flushes outside a line of text, closes the file, or ends the env's call.

Rows that the env holds in its own memory are part of its state, so each copy writes them. Dropping
the repeats is no option: they may be the first steps of an episode that each copy logs as a whole.

A log has the others' records too, so the keeper must judge each read and each seek in it. The
keeper sees neither call, so the process asks by opening the log once more.
"""

import builtins
import fcntl
import gc
import io
import os
import stat
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from os import lseek, pwrite
from typing import Any

from shmvec.errors import SnapshotError
from shmvec.processes.closing import flush
from shmvec.processes.posix.snapshots.files import FOR_SCRATCH, name_of
from shmvec.processes.posix.snapshots.turns import Turns
from shmvec.system.stdlib import replace_open

# Tells the keeper that an `open` comes from here. The flag means nothing to a regular file.
READS_ARE_JUDGED = os.O_NOCTTY
_OPTIONS_OF_OPEN = "buffering", "encoding", "errors", "newline", "closefd", "opener"
# How gzip, bzip2, xz, Zstandard and LZ4 start a stream.
_STREAM_STARTS = b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18"


class SharedLogs:
    """Takes the files that `add` gives it, and those that `open` opens to append from now on."""

    def __init__(self, turns: Turns) -> None:
        self.turns, self._plain_open = turns, builtins.open
        # The logs that the env has not opened to append, in which it may expect to choose a place.
        self._placed: weakref.WeakValueDictionary[int, _Log] = weakref.WeakValueDictionary()
        replace_open(self._open)
        vars(os).update(lseek=self._lseek, pwrite=self._pwrite)

    def add(self, number: int, layers: Iterable[Any]) -> None:
        """Takes the descriptor `number`, and the Python files that write to it."""
        flags, layers = fcntl.fcntl(number, fcntl.F_GETFL), list(layers)
        fcntl.fcntl(number, fcntl.F_SETFL, flags | os.O_APPEND)
        for raw in layers:
            if type(raw) is io.FileIO and "write" not in vars(raw):
                log = _Log(self.turns, raw, layers, flags)
                if not flags & os.O_APPEND:
                    self._placed[number] = log

    def _lseek(self, number: int, offset: int, whence: int, /) -> int:
        if (log := self._placed.get(number)) and log.is_open():
            return log.seek(offset, whence)
        return lseek(number, offset, whence)

    def _pwrite(self, number: int, data: Any, offset: int, /) -> int:
        if (log := self._placed.get(number)) and log.is_open():
            log.take_alone("choose a place in")
        return pwrite(number, data, offset)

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


def _mark(opener: Callable[[Any, int], int], name: Any, flags: int) -> int:
    return opener(name, flags | READS_ARE_JUDGED)


class _Log:
    """Puts its methods in place of a Python file's. `flags` are those that the file came with.

    It refers to a buffered file only weakly, since a cycle would keep a dropped one from flushing.
    """

    def __init__(self, turns: Turns, raw: io.FileIO, layers: list[Any], flags: int) -> None:
        self._turns, self._flags = turns, flags
        self._first_number, self._status = raw.fileno(), os.fstat(raw.fileno())
        self._layers = weakref.WeakSet(each for each in layers if each is not raw)
        self._raw: Callable[[], Any] = weakref.ref(raw) if self._layers else lambda: raw
        texts = [each for each in layers if isinstance(each, io.TextIOBase)]
        self._is_text = bool(texts)
        # Some encodings start a file with a byte-order mark. Only the first writer may add that.
        self._mark = "".encode(texts[0].encoding) if texts and not self._status.st_size else b""
        self._is_in_line = self._is_lent = self._starts_stream = self._holds_stream = False
        self._may_get_text_layer = bool(flags & os.O_APPEND) and not self._is_text
        vars(raw).update(write=self._write, truncate=self._truncate, fileno=self._fileno)
        vars(raw).update(tell=self._tell, seek=self.seek)
        for read in (io.FileIO.read, io.FileIO.readall, io.FileIO.readinto) * raw.readable():
            vars(raw)[read.__name__] = partial(self._read, read)
        for buffer in (each for each in layers if isinstance(each, io.BufferedIOBase)):
            vars(raw)["flush"] = partial(turns.end, self)  # a buffer calls this only to close
            vars(buffer)["flush"] = partial(self._flush, weakref.ref(buffer))
            # The garbage collector clears weak references before a buffer gets its last flush.
            weakref.finalize(buffer, vars(buffer).pop, "flush", None)

    def finish(self) -> None:
        """Completes the present record. A compressed stream that stays open needs its own file."""
        if self._may_get_text_layer:  # the env may have put a TextIOWrapper around the file
            self._may_get_text_layer, users = False, gc.get_referrers(*self._layers)
            self._layers.update(each for each in users if isinstance(each, io.TextIOWrapper))
        flush(list(self._layers))
        self._is_lent = False
        if self._starts_stream and self.is_open():
            self._holds_stream = True
            self._check_stream()

    def is_open(self) -> bool:
        return bool((raw := self._raw()) and not raw.closed)

    def _number(self) -> int:
        if raw := self._raw():
            return io.FileIO.fileno(raw)
        if not os.path.samestat(os.fstat(self._first_number), self._status):
            raise ValueError("I/O operation on closed file")
        return self._first_number

    def _write(self, data: Any) -> int:
        number, content = self._number(), memoryview(data).tobytes()
        self._check_stream()
        self._turns.take(self)
        mark, self._mark = self._mark, b""
        if mark and content.startswith(mark) and os.fstat(number).st_size:
            return len(mark) + self._write(content[len(mark) :])
        count = os.write(number, content)
        self._starts_stream |= content.startswith(_STREAM_STARTS)
        self._is_in_line = self._is_text and not content.endswith(b"\n", 0, count)
        return count

    def _flush(self, reference: Callable[[], Any]) -> None:
        """Ends the turn. A buffer's overflow, which may split a record, does not call this."""
        if buffer := reference():
            type(buffer).flush(buffer)
        if not (self._is_in_line or self._is_lent):
            self._turns.end(self)

    def _fileno(self) -> int:
        """Takes the turn, since the caller may write straight to the descriptor, as NumPy does."""
        number, self._is_lent = self._number(), True
        self._turns.take(self)
        return number

    def _tell(self) -> int:
        """Returns where the next record will be, which an env may note in an index."""
        here = lseek(number := self._number(), 0, os.SEEK_CUR)
        self._turns.take(self)
        if here < os.fstat(number).st_size and not self._may_open(os.O_WRONLY):
            return lseek(number, 0, os.SEEK_END)
        return here

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        here = lseek(number := self._number(), 0, os.SEEK_CUR)
        if offset not in ((here, os.fstat(number).st_size) if whence == os.SEEK_SET else (0,)):
            self.take_alone("go back or ahead in")
        return lseek(number, offset, whence)

    def _truncate(self, size: int | None = None) -> int:
        size = io.FileIO.truncate(self._raw(), size)  # which the keeper judges
        self.take_alone("cut")
        return size

    def _read(self, read: Callable[..., Any], *arguments: Any) -> Any:
        self._require(os.O_RDONLY, "read")
        return read(self._raw(), *arguments)

    def _check_stream(self) -> None:
        if self._holds_stream:
            self._require(os.O_WRONLY, "keep a compressed stream open in")

    def take_alone(self, deed: str) -> None:
        self._require(os.O_WRONLY, deed)
        fcntl.fcntl(self._number(), fcntl.F_SETFL, self._flags)

    def _require(self, access: int, deed: str) -> None:
        if not self._may_open(access):
            raise SnapshotError(
                f"this env and its copies all add to {name_of(self._number())}, so none of them "
                f"can {deed} it. {FOR_SCRATCH}"
            )

    def _may_open(self, access: int) -> bool:
        try:
            if os.fstat(number := self._number()).st_nlink:
                os.close(os.open(name_of(number), access))
        except PermissionError:
            return False
        return True
