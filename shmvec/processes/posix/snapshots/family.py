"""Knows whether a process is the last of those that have copies of one env.

Closing an env may destroy what its copies need, such as a temporary folder. So only the last one
closes it. Each holds a shared lock on one file, which the kernel drops even if the process crashes.
"""

import contextlib
import fcntl
import os

from shmvec.native.syscalls import open_memfd
from shmvec.system.segment import Descriptor


class Family:
    def __init__(self) -> None:
        self._file: Descriptor | None = None  # it gets a byte once somebody has closed the env

    def join(self) -> None:
        """Call it before a fork, and again in the new process, which inherits no lock."""
        self._file = self._file or Descriptor(open_memfd(b"shmvec-family"))
        fcntl.lockf(self._file.number, fcntl.LOCK_SH)

    def leave(self, closes_anyway: bool) -> bool:
        """Returns whether this process is to close the env."""
        file, self._file = self._file, None
        if file is None:
            return True
        with contextlib.closing(file), contextlib.suppress(BlockingIOError, PermissionError):
            if not closes_anyway:
                fcntl.lockf(file.number, fcntl.LOCK_UN)  # or two that leave at once would both fail
                fcntl.lockf(file.number, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_open = not os.pread(file.number, 1, 0)
            os.pwrite(file.number, b"1", 0)
            return is_open or closes_anyway
        return False
