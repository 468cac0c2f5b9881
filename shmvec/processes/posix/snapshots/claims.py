"""Keeps the copies of one env from writing over a file that each of them opens by name.

Copies have the same counters and settings, so they come up with the same names. A name belongs to
the first row that writes the file, and the other rows get an error before they do any harm. An
audit hook sees all that Python opens, renames or removes. It cannot see what a C library does.
"""

import contextlib
import fcntl
import hashlib
import os
import stat
import struct
import sys
from collections.abc import Callable
from typing import Any

from shmvec.errors import SnapshotError
from shmvec.native.syscalls import open_memfd
from shmvec.system.segment import Descriptor

# The digest of a file's real path, and a row. With 32 bytes, none lies across two pages of the log,
# where a reader could see half of it.
_CLAIM = struct.Struct("28si")


class Claims:
    """From now on, watches this process and its forks. It is made at the env's first snapshot.

    `get_row` returns the row of the process that calls it.
    """

    def __init__(self, get_row: Callable[[], int]) -> None:
        self._get_row = get_row
        # All copies append their claims here. An append is atomic, so all agree on which was first.
        self._log = Descriptor(open_memfd(b"shmvec-claims"))
        fcntl.fcntl(self._log.number, fcntl.F_SETFL, os.O_APPEND)
        self._bytes_read = 0
        self._owners: dict[bytes, int] = {}
        sys.addaudithook(self._audit)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if _may_overwrite(flags):
                self._check(path, claims=True)
        elif event == "os.truncate":
            self._check(arguments[0], claims=True)
        elif event == "os.remove":
            self._check(*arguments)
        elif event == "os.rename":
            source, target, source_folder, target_folder = arguments
            self._check(source, source_folder)
            self._check(target, target_folder, claims=True)

    def _check(self, path: Any, folder: int = -1, claims: bool = False) -> None:
        """Raises if the file is another row's. `folder` is the descriptor that `path` starts at."""
        if isinstance(path, int) or (name := _real_name(os.fsdecode(path), folder)) is None:
            return
        key, row = hashlib.blake2s(os.fsencode(name), digest_size=28).digest(), self._get_row()
        if claims and key not in self._owners:
            os.write(self._log.number, _CLAIM.pack(key, row))
        if (owner := self._owner_of(key)) not in (row, None):
            raise SnapshotError(
                f"row {owner} has written {name}, and its copy in row {row} would write over that. "
                "Put shmvec.env_index() into the name when you open the file, or only append to it"
            )

    def _owner_of(self, key: bytes) -> int | None:
        while new := os.pread(self._log.number, 4096 * _CLAIM.size, start := self._bytes_read):
            for claimed, row in _CLAIM.iter_unpack(new):
                self._owners.setdefault(claimed, row)
            self._bytes_read = start + len(new)
        return self._owners.get(key)


def _may_overwrite(flags: int) -> bool:
    is_harmless = flags & (os.O_APPEND | os.O_EXCL) and not flags & os.O_TRUNC
    return flags & os.O_ACCMODE != os.O_RDONLY and not is_harmless


def _real_name(path: str, folder: int) -> str | None:
    """Returns None for what processes may share: a device, a lock file, or compiled code."""
    if path.startswith(("/proc/", "/dev/fd/", "/dev/std")) or path.endswith(".lock"):
        return None
    name = os.path.realpath(os.path.join(f"/proc/self/fd/{folder}" if folder >= 0 else "", path))
    with contextlib.suppress(OSError):  # the file does not exist yet
        if not stat.S_ISREG(os.stat(name).st_mode):
            return None
    return None if "/__pycache__/" in name else name
