"""Sets the files of a snapshot's copies apart, since a fork leaves them one offset between them.

| The file is open to        | Each copy                                                     |
|----------------------------|---------------------------------------------------------------|
| Read, or read and append   | Opens it anew, at the offset that it had at the snapshot      |
| Only write, at its end     | Shares the offset, so that all lines follow each other        |
| Write anywhere else        | Gets a nameless file with the contents as at the snapshot, in |
|                            | place of this one and under all descriptors that it has       |

A file that the worker has inherited is all envs' already, so it never gets the last of these.
"""

import contextlib
import fcntl
import io
import os
import stat
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from shmvec.errors import SnapshotError
from shmvec.native.syscalls import open_memfd
from shmvec.processes.posix.inheritance.reading import Input, reopen
from shmvec.processes.posix.signals import own_descriptors
from shmvec.system.segment import Descriptor

MOST_COPIED_BYTES = 64 << 20


class Opened(NamedTuple):
    """Identifies the file behind a descriptor."""

    kind: int  # as `stat.S_IFMT` gives it
    device: int
    inode: int


def open_descriptors() -> dict[int, Opened]:
    """Returns this process's descriptors, but for the standard streams and the stack's pipe."""
    found = {}
    for number in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, *own_descriptors()}:
        with contextlib.suppress(OSError):  # it was the listing's own
            found[number] = _opened(os.fstat(number))
    return found


def _opened(status: os.stat_result) -> Opened:
    return Opened(stat.S_IFMT(status.st_mode), status.st_dev, status.st_ino)


def name_of(number: int) -> str:
    return os.readlink(f"/proc/self/fd/{number}")


class SavedFiles:
    """The regular files among `descriptors`, as they are now.

    `added` are those that the worker has not inherited, and `own` its Python files.
    """

    def __init__(
        self,
        descriptors: Mapping[int, Opened] | None = None,
        added: Iterable[int] = (),
        own: Iterable[Any] = (),
    ) -> None:
        self._inputs: list[Input] = []
        self._contents: dict[Opened, Descriptor] = {}
        logs, of_python = set(), set(map(_number_of, own))
        for number, opened in (descriptors or {}).items():
            if opened.kind != stat.S_IFREG or name_of(number).startswith("/memfd:shmvec"):
                continue
            flags, offset = fcntl.fcntl(number, fcntl.F_GETFL), os.lseek(number, 0, os.SEEK_CUR)
            file = Input(number, os.fstat(number), flags, offset)
            access, appends = flags & os.O_ACCMODE, flags & os.O_APPEND
            if access == os.O_RDONLY or (access == os.O_RDWR and appends):
                self._inputs.append(file)
            elif number not in added:
                self._inputs += [file] * (access == os.O_RDWR and not file.may_be_a_log)
            elif access == os.O_WRONLY and (appends or offset >= file.status.st_size):
                logs.add(number)
            elif number in of_python:
                self._inputs.append(file)
                self._contents[opened] = _contents_of(number)
            else:  # such a library also has locks and journals, which go by the file's name
                raise SnapshotError(
                    f"a fork cannot copy {name_of(number)}, which a library such as SQLite has "
                    "open for update. Open it only to read, or use set_state"
                )
        self._logs = [each for each in own if _number_of(each) in logs]
        for each in self._logs:
            if type(each) is io.TextIOWrapper:  # so that no copy writes into another's line
                each.reconfigure(line_buffering=True)

    def make_own(self) -> None:
        """Runs in a copy."""
        own = {opened: _contents_of(each.number) for opened, each in self._contents.items()}
        for file in self._inputs:
            if contents := own.get(_opened(file.status)):
                os.dup2(contents.number, file.number, os.get_inheritable(file.number))
                file = file._replace(status=os.fstat(file.number))
            reopen(file)
        for each in self._logs:
            if type(each) is io.FileIO:
                vars(each)["seek"] = partial(_seek_in_log, each)
        self.close()

    def close(self) -> None:
        self._logs = []
        while self._contents:
            self._contents.popitem()[1].close()


def _contents_of(number: int) -> Descriptor:
    if (size := os.fstat(number).st_size) > MOST_COPIED_BYTES:
        raise SnapshotError(
            f"each copy would need its own {name_of(number)}, which is open for update and has "
            f"more than {MOST_COPIED_BYTES >> 20} MiB. Open it only to read, or use set_state"
        )
    copy = Descriptor(open_memfd(b"copy-of-a-file"))
    with open(f"/proc/self/fd/{number}", "rb") as source:
        while (done := os.lseek(copy.number, 0, os.SEEK_CUR)) < size:
            if not os.sendfile(copy.number, source.fileno(), done, size - done):
                break
    return copy


def _number_of(file: Any) -> int | None:
    with contextlib.suppress(OSError, ValueError):  # it is closed, or has no descriptor
        return file.fileno()
    return None


def _seek_in_log(file: io.FileIO, offset: int, whence: int = 0) -> int:
    """Stands in for the `seek` of a raw file, which its buffer calls."""
    if whence == os.SEEK_SET or offset:
        raise OSError(
            f"all copies of this env add to {file.name}, so a seek would write over the others' "
            'data. If it is a scratch file, open it with "w+", and each copy gets a temporary one'
        )
    return type(file).seek(file, offset, whence)
