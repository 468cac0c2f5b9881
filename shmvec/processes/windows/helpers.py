"""How the caller starts and controls its keeper, on Windows.

`WindowsHelpers` has the same methods as the class in posix/helpers.py, which describes them.
"""

import contextlib
import ctypes
import pickle
import subprocess
import sys
from collections.abc import Callable
from ctypes.wintypes import HANDLE
from typing import Any

from shmvec.native.process_table import ProcessTable
from shmvec.processes.closing import Program
from shmvec.processes.threads import ThreadLimits
from shmvec.processes.windows.keeper import keep
from shmvec.processes.windows.parcel import Packer, Parcel, command_for, start
from shmvec.system import kernel32, windows
from shmvec.system.segment import Descriptor, Segment
from shmvec.system.stdlib import preparation_for_spawn

_LAUNCHER = "import subprocess, sys; subprocess.Popen(sys.argv[1:], close_fds=False)"
# shmvec ends a process with these exit codes, to stand for the signals of other systems.
_ENDINGS = {-9: "SIGKILL", -15: "SIGTERM"}
_EXCEPTIONS = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC0000374: "a corrupt heap",
    0xC0000409: "abort() or a corrupt stack",
}


class WindowsHelpers:
    def __init__(self, table: ProcessTable, count: int, method: str) -> None:
        self._table = table
        self._count = count
        self._line = Descriptor(-1)  # a pipe whose other end only the keeper has
        self._alarm = Descriptor(-1)  # the event that wakes the keeper
        self._launcher: subprocess.Popen[bytes] | None = None

    def start(self, program: Callable[[int], Program]) -> None:
        table, self._alarm = self._table, Descriptor(windows.open_event())
        kernel32.CreatePipe(
            ctypes.byref(reader := HANDLE()), ctypes.byref(end := HANDLE()), None, 0
        )
        self._line, writer = Descriptor(reader.value or 0), Descriptor(end.value or 0)
        with contextlib.closing(writer), contextlib.closing(Packer()) as packer:
            for_keeper = table, self._count, ThreadLimits(table.workers)
            parts = for_keeper, table, preparation_for_spawn("shmvec-worker"), program
            pickled: Any = list(map(packer.dumps, parts))
            parcel = Segment.holding(pickle.dumps(Parcel._make([*pickled, packer.handles])))
            given = parcel.number, kernel32.THIS_PROCESS, self._alarm.number
            keeper = [sys.executable, *command_for(keep, *map(packer.share, given), bare=True)]
            packer.share(writer.number)
            self._launcher = start(
                [sys.executable, "-I", "-S", "-c", _LAUNCHER, *keeper],
                packer.handles,
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # out of reach of Ctrl-C
            )

    def has_keeper(self) -> bool:
        with contextlib.suppress(OSError):
            return self._line.number >= 0 and bool(
                kernel32.PeekNamedPipe(self._line.number, None, 0, None, None, None)
            )
        return False

    def are_running(self) -> bool:
        return (self._launcher is not None and self._launcher.poll() is None) or self.has_keeper()

    def wake_keeper(self) -> None:
        if self._alarm.number >= 0:
            kernel32.SetEvent(self._alarm.number)

    @property
    def is_ticking(self) -> bool:
        return self._table.status(self._table.workers)[1] != 0

    def kill(self) -> None:
        if self.is_ticking and self.has_keeper():
            windows.kill(self._table.status(self._table.workers)[1])

    def sweep(self) -> None:
        """Does nothing, since the keeper's job objects have ended whatever was left."""

    def end_worker(self, pid: int, kill: bool) -> None:
        windows.kill(pid, -9 if kill else -15)

    def advice(self, pid: int) -> str:
        return ""

    def is_stuck(self, pid: int, looks: list[Any], seconds: float, stack: Any) -> bool:
        return False

    def let_go(self) -> None:
        self._line.close()
        self._alarm.close()

    @staticmethod
    def describe_exit(code: int) -> str:
        if code >= 0:
            return f"exited with code {code}"
        if code in _ENDINGS:
            return f"was killed by {_ENDINGS[code]}"
        status = code & 0xFFFFFFFF
        return f"crashed with {_EXCEPTIONS.get(status, 'the exit code')} (0x{status:08X})"
