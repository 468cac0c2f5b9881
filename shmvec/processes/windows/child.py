"""How a worker's process begins on Windows."""

import faulthandler
import msvcrt
import os
import pickle
import signal
import sys
import time
from typing import Any, NoReturn

from shmvec.processes.child import run_program, starting
from shmvec.processes.closing import Inherited, Shutdown
from shmvec.processes.windows.parcel import Parcel
from shmvec.system import windows
from shmvec.system.endings import exit_now
from shmvec.system.stdlib import prepare_as_spawned

_ABORTED = 3  # the exit code of C's abort(), where that raises no exception


def run_worker(parcel: int, worker: int, stacks: int) -> NoReturn:
    """The main function of a worker's process.

    `parcel` is the handle of the Parcel, and `stacks` that of the file which faulthandler writes
    to. Ctrl-C needs no handler here, because it is turned off for the worker's whole process group.
    """
    signal.signal(signal.SIGBREAK, signal.SIG_IGN)
    opened = Parcel.open(parcel)
    for number in (parcel, stacks, *opened.handles):  # the envs' programs must not inherit these
        os.set_handle_inheritable(number, False)
    table = pickle.loads(opened.table)
    shutdown = Shutdown(table, worker, Inherited())
    with starting(table, worker):
        # The keeper records the pid only after it has put this process into its job object.
        while table.status(worker)[1] != os.getpid():
            time.sleep(0.001)
        prepare_as_spawned(pickle.loads(opened.preparation))
        faulthandler.disable()
        faulthandler.enable(descriptor := msvcrt.open_osfhandle(stacks, 0), all_threads=True)
        table.handle_signals(worker, -1, (), ())
        table.observe(0, descriptor, 0, 0, shutdown.hurry)
        if sys.breakpointhook is sys.__breakpointhook__ and "PYTHONBREAKPOINT" not in os.environ:
            sys.breakpointhook = _refuse_breakpoint
        program = pickle.loads(opened.program)
        for number in (parcel, *opened.handles):
            windows.close(number)
        shutdown.program = program(worker)
    run_program(shutdown)
    exit_now(0)


def is_crash(code: int) -> bool:
    """Whether this exit code, as a signed number, is that of abort() or of a Windows exception."""
    return code == _ABORTED or code < -0xFFFF


def _refuse_breakpoint(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "on Windows, breakpoint() in a worker cannot use the console. With num_workers=0 the envs "
        "run in your own process, under any debugger"
    )
