"""What each signal means to a worker. csrc/system/signals.h has the handlers and the reasons."""

import contextlib
import faulthandler
import os
import signal
from collections.abc import Callable, Iterator

from shmvec.native.process_table import ProcessTable
from shmvec.processes.posix.pipes import pipe
from shmvec.system.segment import Descriptor

# What schedulers send to warn or end a job.
JOB_SIGNALS = (
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM,
    signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU,
)  # fmt: skip
CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_HURRY = signal.SIGURG  # from the observer to the main thread
_DUMP = signal.SIGWINCH  # never sent: it only gets the observer a handler of faulthandler's

_kept_open: list[Descriptor] = []


def handle_signals(
    table: ProcessTable, worker: int, hurry: Callable[..., None], keeper: int
) -> None:
    """Installs a worker's handlers, and starts its observer (csrc/system/observer.h).

    `hurry` is called as Python's handlers are, between two bytecodes or when a wait is interrupted.
    If the main thread is stuck in C, it is called on a new thread.
    Unless `keeper` is 0, the observer kills the worker once that process has died.
    """
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    for number in (*JOB_SIGNALS, signal.SIGCHLD, _DUMP):
        faulthandler.unregister(number)
        # Python cannot see the handlers in C. An env that saves a handler and restores it gets
        # this one, and would otherwise get the default, which is to die.
        signal.signal(number, table.on_job_signal if number in JOB_SIGNALS else signal.SIG_DFL)
    signal.signal(_HURRY, hurry)
    faulthandler.disable()
    _kept_open[:] = reader, writer = pipe()
    for end in (reader, writer):
        os.set_blocking(end.number, False)
    table.handle_signals(worker, reader.number, JOB_SIGNALS, CRASHES)
    # Only the thread that has crashed: reading the frames of one that runs could crash again.
    faulthandler.enable(writer.number, all_threads=False)
    faulthandler.register(_DUMP, writer.number, all_threads=True)
    table.observe(_DUMP, writer.number, keeper, _HURRY, hurry)


@contextlib.contextmanager
def job_signals_held() -> Iterator[None]:
    """For the caller's fork: Python drops what a handler raises while the fork's hooks run."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
