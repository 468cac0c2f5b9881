"""The implementation of `host` (see host.py) for Linux and macOS.

An argument that is called `number` is a file descriptor.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import resource
import secrets
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from shmvec.native.syscalls import open_memfd, open_unlinked_shm
from shmvec.system.platform import PORTABLE
from shmvec.system.stdlib import shared_memory_descriptor
from shmvec.system.streams import reserve_standard_streams

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

close = os.close


def duplicate(number: int) -> int:
    """Like `os.dup`, but the copy never gets the number of a standard stream."""
    reserve_standard_streams()
    return os.dup(number)


def receive(ticket: Any) -> int:
    reserve_standard_streams()
    # A forkserver that was started without its standard streams can pass on such a low number.
    if (number := ticket.detach()) <= 2:
        received, number = number, duplicate(number)
        os.close(received)
        reserve_standard_streams()
    os.set_inheritable(number, False)
    return number


def open_segment() -> int:
    return _memfd(b"shmvec") or open_unlinked_shm(f"/shmvec-{secrets.token_hex(8)}".encode())


def open_sparse_file(name: bytes) -> int:
    if number := _memfd(name):
        return number
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def zero_pages(size: int) -> mmap.mmap:
    # With MAP_NORESERVE, Linux grants more than would fit if all of it were written.
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | 0x4000 * (sys.platform == "linux"))


def open_shared_memory(memory: Any) -> int:
    return duplicate(shared_memory_descriptor(memory))


def open_hint() -> tuple[int, int]:
    """Opens a pipe that never blocks. Returns the end that a sleeper waits on, and the other.

    Where there are no futexes, writing to the other end is what wakes the sleeper.
    """
    reserve_standard_streams()
    for end in (ends := os.pipe()):
        os.set_blocking(end, False)
    return ends


def _memfd(name: bytes) -> int | None:
    """Opens a memfd file. Returns None on the portable path, or if memfd_create is unavailable.

    The kernel may lack that system call, or a sandbox may refuse it.
    """
    reserve_standard_streams()
    try:
        return None if PORTABLE else open_memfd(name)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM, errno.EACCES):
            raise
        return None


def path_to_reopen(number: int) -> str:
    """Returns a path that opens the descriptor's file anew. On Linux the file may be deleted."""
    if sys.platform == "darwin":  # where opening /dev/fd/N only duplicates the descriptor
        return os.fsdecode(fcntl.fcntl(number, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return f"/proc/self/fd/{number}"


def soft_limit(name: str) -> int | None:
    """Returns the soft limit of the resource RLIMIT_`name`, or None if it is unlimited."""
    limit = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0]
    return None if limit == resource.RLIM_INFINITY else limit


def sync(path: Path) -> None:
    """Returns when the file, or the folder's list of names, is on the disk."""
    number = os.open(path, os.O_RDONLY)
    try:
        os.fsync(number)
        if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
            with contextlib.suppress(OSError):  # some file systems cannot do more
                fcntl.fcntl(number, fcntl.F_FULLFSYNC)
    finally:
        os.close(number)


def replace(source: Path, target: Path, seconds: float) -> None:
    """Renames `source` to `target`. No reader can block that here, so `seconds` is unused."""
    os.replace(source, target)


def open_to_read(path: Path) -> IO[bytes]:
    """Opens a file that another process may be replacing. POSIX allows that at any time."""
    return path.open("rb")


def lock(file: IO[Any]) -> None:
    """Locks the file until it is closed. Raises OSError at once if another process has the lock.

    A forked child does not inherit the lock.
    """
    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def unlock(file: IO[Any]) -> None:
    fcntl.lockf(file, fcntl.LOCK_UN)


def signal_after(seconds: float, handler: Callable[[int, Any], None]) -> Callable[[], None]:
    """Interrupts the main thread with `handler` after `seconds`.

    `handler` is the one that is installed for STOP_SIGNALS. Returns a function that cancels the
    timer.
    """
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)

    def cancel() -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)

    return cancel


def kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
