"""Sets the files of a snapshot's copies apart, since a fork leaves them one offset between them.

| The file is open to        | Each copy                                                     |
|----------------------------|---------------------------------------------------------------|
| Read, or is a folder       | Opens it anew, at the offset that it had at the snapshot      |
| Write, and has no name     | Gets a nameless file with the contents as at the snapshot, in |
|                            | place of this one and under all descriptors that it has       |
| Write at its end: a *log*  | Appends to it, as the original then does: see `logs`          |

Any other file is refused. A private version of a named file would end with the copy, and whoever
opened the name would get the original's data.

A file that the worker has inherited is all envs' already, so it only gets a place to read from.
"""

import contextlib
import fcntl
import os
import stat
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from shmvec.errors import SnapshotError
from shmvec.native.syscalls import open_memfd
from shmvec.processes.posix.inheritance.reading import Input, reopen
from shmvec.processes.posix.signals import own_descriptors
from shmvec.system.segment import Descriptor

MOST_COPIED_BYTES = 64 << 20
FOR_SCRATCH = "For scratch data use tempfile.TemporaryFile, of which each copy gets its own"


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
    """The files and folders among `descriptors`, as they are now.

    `added` are those that the worker has not inherited, and `own` its Python files. `logs` has the
    Python files of each log by descriptor, and `names` those of the added inputs and of the logs.
    """

    def __init__(
        self,
        descriptors: Mapping[int, Opened] | None = None,
        added: Container[int] = (),
        own: Iterable[Any] = (),
    ) -> None:
        self.logs: dict[int, list[Any]] = {}
        self.names: tuple[list[str], list[str]] = [], []
        self._inputs: list[Input] = []
        self._contents: dict[Opened, Descriptor] = {}
        of_python = defaultdict(list)
        for each in own:
            of_python[_number_of(each)].append(each)
        for number, opened in (descriptors or {}).items():
            flags = fcntl.fcntl(number, fcntl.F_GETFL)
            has_offset = opened.kind in (stat.S_IFREG, stat.S_IFDIR) and not flags & os.O_PATH
            if not has_offset or name_of(number).startswith("/memfd:shmvec"):
                continue
            file = Input(number, os.fstat(number), flags, os.lseek(number, 0, os.SEEK_CUR))
            access, appends = flags & os.O_ACCMODE, flags & os.O_APPEND
            if number not in added:
                if access == os.O_WRONLY or (file.may_be_a_log and not appends):
                    continue
            elif file.status.st_nlink:
                self.names[access != os.O_RDONLY].append(name_of(number))
                if access != os.O_RDONLY:
                    _check_is_log(file, is_pythons=number in of_python)
                    self.logs[number] = of_python[number]
                    file = file._replace(flags=flags | os.O_APPEND)
            elif access != os.O_RDONLY:
                self._contents[opened] = _contents_of(number)
            self._inputs.append(file)
        if both := set(self.names[0]) & set(self.names[1]):
            raise SnapshotError(
                f"a fork cannot copy {min(both)}, which the env has open both to write and to "
                f"read. {FOR_SCRATCH}, or use set_state"
            )

    def make_own(self) -> None:
        """Runs in a copy."""
        own = {opened: _contents_of(each.number) for opened, each in self._contents.items()}
        for file in self._inputs:
            if contents := own.get(_opened(file.status)):
                os.dup2(contents.number, file.number, os.get_inheritable(file.number))
                file = file._replace(status=os.fstat(file.number))
            reopen(file)
        self.close()

    def close(self) -> None:
        self.logs = {}
        while self._contents:
            self._contents.popitem()[1].close()


def _check_is_log(file: Input, is_pythons: bool) -> None:
    """A library's file must be open only to append, since nothing sees it go back or read."""
    appends, is_at_end = file.flags & os.O_APPEND, file.offset >= file.status.st_size
    if not ((appends or is_at_end) if is_pythons else (appends and not file.flags & os.O_RDWR)):
        holder = "the env" if is_pythons else "a library, such as SQLite,"
        raise SnapshotError(
            f"a fork cannot copy {name_of(file.number)}, which {holder} has open for update. "
            f"Open it only to read or to append. {FOR_SCRATCH}, or use set_state"
        )


def _contents_of(number: int) -> Descriptor:
    if (size := os.fstat(number).st_size) > MOST_COPIED_BYTES:
        raise SnapshotError(
            f"each copy would need its own temporary file {name_of(number)}, which has more than "
            f"{MOST_COPIED_BYTES >> 20} MiB. If the env can set its own state, use set_state"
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
