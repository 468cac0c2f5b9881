"""Keeps an env and its copies from writing over the files that they open by name.

Copies have the same counters and settings, so they come up with the same names. Any copy may
append to a file. Only a file's sole writer may overwrite, rename or remove it: any other process
gets an error first. The rule holds after the writer has ended too, since its results must stay.

An audit hook sees what Python does to files. It cannot see what a C library does.
"""

import contextlib
import fcntl
import hashlib
import os
import stat
import struct
import sys
import time
from typing import Any

from shmvec.errors import SnapshotError
from shmvec.native.syscalls import open_memfd
from shmvec.system.segment import Descriptor

# The digest of a real path, a writer's pid, and whether it only appends. With 32 bytes, no claim
# lies across two pages of the log, where a reader could see half of it.
_CLAIM = struct.Struct("=27si?")
_SEVERAL = -1  # in place of a pid
_OPEN_ALREADY = "/proc/", "/dev/fd/", "/dev/std"
_TICK = 0.02  # the most seconds by which a file's times lag behind the clock


class Claims:
    """Watches this process and its forks, from the env's first snapshot on.

    `started` is the time at which the worker began. A file that has changed between then and the
    first snapshot counts as the original's, since nothing was watching yet.
    """

    def __init__(self, started: float) -> None:
        # Each process appends its claims here. Appends are atomic, so all see the same order.
        self._log = Descriptor(open_memfd(b"shmvec-claims"))
        fcntl.fcntl(self._log.number, fcntl.F_SETFL, os.O_APPEND)
        self._bytes_read = 0
        self._writers: dict[bytes, int] = {}
        self._original = self._own_pid = os.getpid()
        self._unwatched = started - _TICK, time.time()
        self._is_closing = False
        sys.addaudithook(self._audit)

    def become_copy(self) -> None:
        self._own_pid = os.getpid()

    def start_closing(self) -> None:
        """Whichever process closes the env may remove the files of all its copies."""
        self._is_closing = True

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        match event, arguments:
            case "open", (path, _, flags) if flags & os.O_ACCMODE != os.O_RDONLY:
                if (name := _real_name(path)) and not os.path.isdir(name):
                    if flags & os.O_EXCL:
                        self._create(name)
                    else:
                        self._write(name, appends=flags & (os.O_APPEND | os.O_TRUNC) == os.O_APPEND)
            case "os.mkdir", (path, _, folder):
                self._create(_real_name(path, folder))
            case "os.truncate", (path, _):
                self._write(_real_name(path))
            case "os.remove" | "os.rmdir" | "shutil.rmtree", (path, *folder):
                self._remove(_real_name(path, *folder))
            case "os.rename", (source, target, source_folder, target_folder):
                self._remove(_real_name(source, source_folder))
                self._write(_real_name(target, target_folder))

    def _create(self, name: str | None) -> None:
        if name and not os.path.exists(name):
            self._write(name, appends=True)

    def _remove(self, name: str | None) -> None:
        if name and os.path.exists(name) and not self._is_closing:
            self._write(name)

    def _write(self, name: str | None, appends: bool = False) -> None:
        if name is None:
            return
        key = hashlib.blake2s(os.fsencode(name), digest_size=27).digest()
        if self._writer_of(key) is None and self._is_originals(name):
            self._claim(key, self._original, appends=False)
        if (writer := self._writer_of(key)) is None or (appends and writer != _SEVERAL):
            self._claim(key, self._own_pid, appends)
        if not appends and self._writer_of(key) != self._own_pid:
            raise SnapshotError(
                f"another copy of this env, or the original, also writes {name}, and one would "
                "lose its data. Put os.getpid() into the name each time that you open the file, "
                "or only append to it"
            )

    def _is_originals(self, name: str) -> bool:
        with contextlib.suppress(OSError):  # it does not exist
            status, (start, end) = os.stat(name), self._unwatched
            return start <= status.st_ctime and (status.st_ctime <= end or os.path.isdir(name))
        return False

    def _claim(self, key: bytes, pid: int, appends: bool) -> None:
        if self._writers.get(key) != pid:
            os.write(self._log.number, _CLAIM.pack(key, pid, appends))

    def _writer_of(self, wanted: bytes) -> int | None:
        while new := os.pread(self._log.number, 4096 * _CLAIM.size, start := self._bytes_read):
            for key, pid, appends in _CLAIM.iter_unpack(new):
                if self._writers.setdefault(key, pid) != pid and appends:
                    self._writers[key] = _SEVERAL
            self._bytes_read = start + len(new)
        return self._writers.get(wanted)


def _real_name(path: Any, folder: int | None = None) -> str | None:
    """Returns None for what processes may share: a device, a lock file, or compiled code.

    A relative `path` starts at the descriptor `folder`, if that is one.
    """
    if isinstance(path, int) or (path := os.fsdecode(path)).startswith(_OPEN_ALREADY):
        return None
    start = "" if folder in (None, -1) else f"/proc/self/fd/{folder}"
    name = os.path.realpath(os.path.join(start, path))
    with contextlib.suppress(OSError):  # it does not exist
        if stat.S_IFMT(os.stat(name).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
            return None
    return None if name.endswith(".lock") or "/__pycache__/" in name else name
