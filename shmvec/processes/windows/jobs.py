"""Job objects: when one is closed, Windows ends every process in it, however detached."""

import ctypes
import struct
import time

from shmvec.system import kernel32, windows
from shmvec.system.segment import Descriptor

_ACCOUNTING, _EXTENDED_LIMITS = 1, 9  # kinds of information about a job
_KILL_ON_CLOSE = 0x2000
# For both kinds: the size of its structure in a 64-bit process, and the offset of the field that is
# used.
_LIMITS_BYTES, _FLAGS_AT = 144, 16
_ACCOUNTING_BYTES, _ACTIVE_AT = 48, 40
_GIVE_UP = 0.5  # a process that waits for a driver outlasts being ended


class JobObject(Descriptor):
    """A job object that holds the process `pid`, and every process that it starts from now on."""

    def __init__(self, pid: int) -> None:
        super().__init__(kernel32.CreateJobObject(None, None))
        limits = ctypes.create_string_buffer(_LIMITS_BYTES)
        struct.pack_into("I", limits, _FLAGS_AT, _KILL_ON_CLOSE)
        kernel32.SetInformationJobObject(self.number, _EXTENDED_LIMITS, limits, _LIMITS_BYTES)
        rights = windows.PROCESS_SET_QUOTA | windows.PROCESS_TERMINATE
        with windows.opened_process(pid, rights) as process:
            kernel32.AssignProcessToJobObject(self.number, process)

    def end(self) -> None:
        """Ends the job's processes, and waits up to `_GIVE_UP` seconds for them to be gone."""
        kernel32.TerminateJobObject(self.number, -9)
        deadline = time.monotonic() + _GIVE_UP
        while self._active() and time.monotonic() < deadline:
            time.sleep(0.002)
        self.close()

    def _active(self) -> int:
        counts = ctypes.create_string_buffer(_ACCOUNTING_BYTES)
        kernel32.QueryInformationJobObject(self.number, _ACCOUNTING, counts, len(counts), None)
        return struct.unpack_from("I", counts, _ACTIVE_AT)[0]
