"""Gives each worker its own position in the files that the caller has open for reading.

A forked process shares a file's offset with its parent. So each read would take data from all the
others, and move the caller's position. A worker therefore opens each such file anew, under the same
descriptor and at the place where the caller stood at the fork.

A file that is open for both reading and writing may be a log, whose writers must share one offset.
If the caller stands at its end, it stays shared until the worker seeks in it.
"""

import contextlib
import fcntl
import io
import os
import stat
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from shmvec.system.posix import path_to_reopen


class Input(NamedTuple):
    """A descriptor from which an env may read a regular file, or list a folder."""

    number: int
    status: os.stat_result
    flags: int
    offset: int

    @property
    def may_be_a_log(self) -> bool:
        return self.flags & os.O_ACCMODE == os.O_RDWR and self.offset >= self.status.st_size


def find_inputs(found: list[Any]) -> list[Input]:
    """Lists this process's inputs. `found` has its Python files, among other objects.

    A C library's descriptor counts only if it is read-only, since its seeks cannot be seen.
    """
    of_python, inputs = dict(_by_number(found, io.FileIO)), []
    # A buffer that also writes is emptied in the guard, so what it has read ahead does not count.
    emptied = dict(_by_number(found, io.BufferedRandom))
    for number in sorted({*map(int, os.listdir("/dev/fd")), *of_python}):
        with contextlib.suppress(OSError, ValueError):  # it has been closed since, or has no offset
            status, flags = os.fstat(number), fcntl.fcntl(number, fcntl.F_GETFL)
            access = flags & os.O_ACCMODE
            is_read = access == os.O_RDONLY or (access == os.O_RDWR and number in of_python)
            has_offset = stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR)
            if is_read and has_offset and number not in (1, 2):
                offset = os.lseek(number, 0, os.SEEK_CUR)
                offset = emptied[number].tell() if number in emptied else offset
                inputs.append(Input(number, status, flags, offset))
    return inputs


def make_own(inputs: list[Input], found: list[Any]) -> None:
    """Runs in a worker. Reopens the inputs, or has those that may be logs reopened at a seek."""
    undecided = {each.number: each for each in inputs if each.may_be_a_log}
    for each in inputs:
        if each.number not in undecided:
            reopen(each)
    for number, file in _by_number(found, io.FileIO):
        if number in undecided:
            vars(file)["seek"] = partial(_seek, file, undecided)
    for _, file in _by_number(found, io.BufferedRandom):
        with contextlib.suppress(OSError):
            file.tell()  # while it was emptied, the buffer has noted the null device's position


def _seek(file: io.FileIO, undecided: dict[int, Input], offset: int, whence: int = 0) -> int:
    """Stands in for the `seek` of a raw file, which its buffer calls.

    A writer only asks where it is, or goes to the end. Any other seek is made in order to read.
    """
    if (whence == os.SEEK_SET or offset) and (shared := undecided.pop(file.fileno(), None)):
        reopen(shared._replace(offset=file.tell()))
    return type(file).seek(file, offset, whence)


def reopen(shared: Input) -> None:
    """Opens the file anew, under the same descriptor and at the offset that is noted."""
    number = shared.number
    try:
        if not os.path.samestat(os.fstat(number), shared.status):
            return  # another file has got the number since the fork
    except OSError:  # it has been closed since the fork
        return
    try:
        flags = shared.flags & (os.O_ACCMODE | os.O_APPEND)
        _replace(number, path_to_reopen(number), flags, shared.offset)
    except OSError as error:
        # A read or a write must then fail, and not give wrong data.
        if number < os.sysconf("SC_OPEN_MAX"):
            useless = os.devnull if stat.S_ISDIR(shared.status.st_mode) else os.sep
            _replace(number, useless, os.O_RDONLY, 0)  # another file could get a closed number
        else:  # the limit has been lowered since, so no file can get this number again
            try:
                os.close(number)
            except OSError:  # the descriptor is one of Valgrind's, which no env reads
                return
        advice = "An env that needs it must open it in its factory"
        print(f"shmvec: a worker cannot use your open file: {error}. {advice}", file=sys.stderr)


def _replace(number: int, path: str, flags: int, offset: int) -> None:
    own = os.open(path, flags)
    try:
        os.lseek(own, offset, os.SEEK_SET)
        os.dup2(own, number, os.get_inheritable(number))
    finally:
        os.close(own)


def _by_number(found: list[Any], kind: type) -> Iterator[tuple[int, Any]]:
    """Yields each open file of that class, after its descriptor."""
    for each in found:
        if issubclass(type(each), kind):
            with contextlib.suppress(ValueError):  # it is closed, or has no descriptor
                yield each.fileno(), each
