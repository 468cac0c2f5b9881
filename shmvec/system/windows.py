"""The implementation of `host` (see host.py) for Windows.

An argument that is called `number` is a handle.

A segment is a temporary file, which is deleted when its last handle is closed. It needs a file
because it is sized only after the workers have it, and a mapping without a file must be sized when
it is made. Windows keeps such a file in memory for as long as there is room.
"""

import contextlib
import ctypes
import mmap
import msvcrt
import os
import secrets
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from ctypes.wintypes import DWORD, HANDLE
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from shmvec.system import kernel32
from shmvec.system.kernel32 import THIS_PROCESS

_Result = TypeVar("_Result")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)

PROCESS_TERMINATE, PROCESS_DUP_HANDLE, PROCESS_SET_QUOTA = 0x1, 0x40, 0x100
_CLOSE_SOURCE, _SAME_ACCESS = 1, 2
_READ_AND_WRITE, _CREATE_NEW, _MAP_WRITE = 0xC0000000, 1, 2
_TEMPORARY, _DELETE_ON_CLOSE, _SET_SPARSE = 0x100, 0x04000000, 0x900C4

close = kernel32.CloseHandle


def duplicate(number: int, inheritable: bool = False) -> int:
    return _copy(THIS_PROCESS, number, inheritable, _SAME_ACCESS)


def _copy(process: int, number: int, inheritable: bool, options: int) -> int:
    copy = ctypes.byref(result := HANDLE())
    kernel32.DuplicateHandle(process, number, THIS_PROCESS, copy, 0, inheritable, options)
    return result.value or 0


@contextlib.contextmanager
def opened_process(pid: int, rights: int) -> Iterator[int]:
    handle = kernel32.OpenProcess(rights, False, pid)
    try:
        yield handle
    finally:
        close(handle)


class Ticket(NamedTuple):
    """A handle of the process `pid`, which one other process may take from it."""

    pid: int
    number: int

    def detach(self) -> int:
        with opened_process(self.pid, PROCESS_DUP_HANDLE) as owner:
            return _copy(owner, self.number, False, _SAME_ACCESS | _CLOSE_SOURCE)


def receive(ticket: Any) -> int:
    """Returns the handle that `ticket` stands for.

    In a process that multiprocessing is starting, the ticket is already the handle itself.
    """
    return ticket if isinstance(ticket, int) else ticket.detach()


def open_segment() -> int:
    return open_sparse_file(b"shmvec")


def open_sparse_file(name: bytes) -> int:
    path = os.path.join(tempfile.gettempdir(), f"{name.decode()}-{secrets.token_hex(8)}")
    flags = _TEMPORARY | _DELETE_ON_CLOSE
    handle = kernel32.CreateFile(path, _READ_AND_WRITE, 0, None, _CREATE_NEW, flags, None)
    # If the file system has no sparse files, the unused parts simply take room too.
    with contextlib.suppress(OSError):
        kernel32.DeviceIoControl(handle, _SET_SPARSE, None, 0, None, 0, ctypes.byref(DWORD()), None)
    return handle


def zero_pages(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size)


def open_shared_memory(memory: Any) -> int:
    return kernel32.OpenFileMapping(_MAP_WRITE, False, memory.name)


def open_event() -> int:
    """Creates an event that, once it is set, stays set until one wait has seen it."""
    return kernel32.CreateEvent(None, False, False, None)


def open_hint() -> tuple[int, int]:
    """Returns two handles of a new event: one for a sleeper to wait on, and one to wake it with."""
    return (event := open_event()), duplicate(event)


def soft_limit(name: str) -> int | None:
    return None


def sync(path: Path) -> None:
    """Returns when the file is on the disk. A folder cannot be synced."""
    if not path.is_dir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def replace(source: Path, target: Path, seconds: float) -> None:
    """Renames `source` to `target`, waiting up to `seconds` while a program has either open."""
    _retry_while_denied(lambda: os.replace(source, target), seconds)


def open_to_read(path: Path) -> IO[bytes]:
    """Opens a file that another process may be replacing.

    During a replacement, Windows denies access just as it does for a missing permission. So a
    denial counts only once it has lasted for two seconds.
    """
    return _retry_while_denied(lambda: path.open("rb"), seconds=2)


def _retry_while_denied(action: Callable[[], _Result], seconds: float) -> _Result:
    """Returns the result of `action`. Its PermissionError is raised only after `seconds`."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(0.01)
    return action()


def lock(file: IO[Any]) -> None:
    """Locks the file until it is closed. Raises OSError at once if another process has the lock."""
    _change_lock(file, msvcrt.LK_NBLCK)


def unlock(file: IO[Any]) -> None:
    _change_lock(file, msvcrt.LK_UNLCK)


def _change_lock(file: IO[Any], change: int) -> None:
    """Nobody else can read a locked byte, so the byte is one that lies far behind the data."""
    position = os.lseek(number := file.fileno(), 0, os.SEEK_CUR)
    os.lseek(number, 2**31 - 2, os.SEEK_SET)
    try:
        msvcrt.locking(number, change, 1)
    finally:
        os.lseek(number, position, os.SEEK_SET)


def signal_after(seconds: float, handler: Callable[[int, Any], None]) -> Callable[[], None]:
    """Interrupts the main thread with `handler` after `seconds`, by raising SIGINT.

    Nothing happens unless `handler` is installed for SIGINT. Returns a function that cancels the
    timer.
    """
    timer = threading.Timer(seconds, signal.raise_signal, [signal.SIGINT])
    if signal.getsignal(signal.SIGINT) == handler:
        timer.start()
    return timer.cancel


def kill(pid: int, code: int = -9) -> None:
    """Ends the process with the exit code `code`. The default is what SIGKILL gives elsewhere."""
    with contextlib.suppress(OSError), opened_process(pid, PROCESS_TERMINATE) as process:
        kernel32.TerminateProcess(process, code)
