"""`host` on Linux and macOS. A `number` is a file descriptor."""

import errno
import fcntl
import os
import resource
import secrets
import signal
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
    """Like `os.dup`, but never in the place of a standard stream."""
    reserve_standard_streams()
    return os.dup(number)


def receive(ticket: Any) -> int:
    reserve_standard_streams()
    if (number := ticket.detach()) <= 2:  # from a forkserver that was started without its streams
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


def open_shared_memory(memory: Any) -> int:
    return duplicate(shared_memory_descriptor(memory))


def open_hint() -> tuple[int, int]:
    """What a sleeper waits on, and what wakes it: the ends of a pipe that never blocks."""
    reserve_standard_streams()
    for end in (ends := os.pipe()):
        os.set_blocking(end, False)
    return ends


def _memfd(name: bytes) -> int | None:
    """None where the kernel has no memfd_create, or a sandbox refuses it."""
    reserve_standard_streams()
    try:
        return None if PORTABLE else open_memfd(name)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM, errno.EACCES):
            raise
        return None


def soft_limit(name: str) -> int | None:
    """Of RLIMIT_`name`. None if there is none."""
    limit = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0]
    return None if limit == resource.RLIM_INFINITY else limit


def sync(path: Path) -> None:
    """Returns when the file, or the folder's list of names, is on the disk."""
    number = os.open(path, os.O_RDONLY)
    try:
        os.fsync(number)
    finally:
        os.close(number)


def replace(source: Path, target: Path, seconds: float) -> None:
    """No reader can be in the way, so it needs none of the `seconds`."""
    os.replace(source, target)


def lock(file: IO[bytes]) -> None:
    """Until the file is closed. A fork does not inherit it. Raises OSError in place of waiting."""
    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def signal_after(seconds: float, handler: Callable[[int, Any], None]) -> Callable[[], None]:
    """Interrupts the main thread with the `handler` of STOP_SIGNALS. Returns what calls it off."""
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)

    def cancel() -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)

    return cancel


def kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
