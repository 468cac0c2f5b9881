"""The process between the caller and its workers on Windows.

    caller -> launcher -> keeper -> workers -> the envs' own programs

The launcher exits at once, so the keeper is no longer in the caller's process tree. If a job runner
ends the caller with all its descendants, the keeper survives to have the envs closed.

The keeper alone holds a job object for each worker, and one around itself. So if the keeper is
killed, Windows ends all that it has started, and no guard is needed.
"""

import contextlib
import ctypes
import msvcrt
import os
import pickle
import signal
import subprocess
import tempfile
import threading
from ctypes.wintypes import HANDLE
from typing import IO, NamedTuple

from shmvec.native.process_table import ProcessTable
from shmvec.processes.keeping import Keeper
from shmvec.processes.windows.child import is_crash, run_worker
from shmvec.processes.windows.jobs import JobObject
from shmvec.processes.windows.parcel import Parcel, command_for, start
from shmvec.system import kernel32, windows
from shmvec.system.segment import Descriptor
from shmvec.system.stdlib import interpreter_itself

# In this error mode, a crash ends the process without a dialog that waits for a click. Child
# processes inherit the mode.
_NO_DIALOGS = 0x3


def keep(parcel: int, caller: int, alarm: int) -> None:
    """The main function of the keeper's process.

    The arguments are handles: of the Parcel, of the caller's process, and of the event with which
    the caller wakes the keeper.
    """
    signal.signal(signal.SIGBREAK, signal.SIG_IGN)
    kernel32.SetErrorMode(_NO_DIALOGS)
    opened = Parcel.open(parcel)
    table, count, threads = pickle.loads(opened.for_keeper)
    table.record_start(table.workers, os.getpid())
    JobObject(os.getpid()).number = -1  # so that the handle stays open until the end
    _WindowsKeeper(table, count, [parcel, *opened.handles], caller, alarm).run(threads)
    os._exit(0)


class _Process(NamedTuple):
    popen: "subprocess.Popen[bytes]"
    job: JobObject
    stacks: IO[bytes]  # the file that the worker's faulthandler writes to


class _WindowsKeeper(Keeper):
    """The keeper on Windows. Each worker inherits `handles`, of which the first is the Parcel's."""

    def __init__(
        self, table: ProcessTable, count: int, handles: list[int], caller: int, alarm: int
    ) -> None:
        super().__init__(table, count)
        self._handles, self._caller, self._alarm = handles, caller, alarm
        self._processes: dict[int, _Process] = {}  # by pid

    def _launch(self, worker: int) -> int:
        """Starts the worker's process in a job object of its own, and returns its pid.

        The worker waits until its start is recorded, so it is in the job before it builds any env.
        """
        stacks = tempfile.TemporaryFile(prefix="shmvec-stacks-", buffering=0)  # noqa: SIM115
        shared = Descriptor(windows.duplicate(msvcrt.get_osfhandle(stacks.fileno()), True))
        executable, environment = interpreter_itself()
        command = [executable, *command_for(run_worker, self._handles[0], worker, shared.number)]
        with contextlib.closing(shared):
            handles = [*self._handles, shared.number]
            popen = start(command, handles, env=environment)
        try:
            self._processes[popen.pid] = _Process(popen, JobObject(popen.pid), stacks)
        except OSError:
            popen.kill()  # or it would wait for its start to be recorded
            raise
        # Each worker gets a thread that waits for its end, since one wait takes at most 64 handles.
        threading.Thread(target=self._tell_of_end, args=[popen], daemon=True).start()
        return popen.pid

    def _tell_of_end(self, popen: "subprocess.Popen[bytes]") -> None:
        popen.wait()
        kernel32.SetEvent(self._alarm)

    def _await_request(self, seconds: float) -> bool:
        return _first_of([self._caller, self._alarm], seconds) != 0

    def _await_end(self, seconds: float) -> None:
        _first_of([self._alarm], seconds)

    def _reap(self) -> None:
        for pid, (popen, job, stacks) in list(self._processes.items()):
            if popen.returncode is None:
                continue
            del self._processes[pid]
            worker, code = self._workers.pop(pid), ctypes.c_int32(popen.returncode).value
            with stacks:
                stacks.seek(0)
                _, found, last = stacks.read().rpartition(b"Current thread")
            if found and is_crash(code):
                self._table.record_crash(worker, last.partition(b"\n\n")[0])
            job.end()
            self._table.record_end(worker, code)

    def _sweep(self) -> None:
        for process in self._processes.values():
            process.job.end()


def _first_of(handles: list[int], seconds: float) -> int:
    """Waits until one of `handles` is signalled, and returns the index of the first that is.

    If `seconds` pass first, the result is a number larger than any index.
    """
    listed = (HANDLE * len(handles))(*handles)
    return kernel32.WaitForMultipleObjects(len(handles), listed, False, int(1000 * seconds))
