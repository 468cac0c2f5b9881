"""What each signal means to a worker. csrc/system/signals.h has the handlers and the reasons."""

import contextlib
import faulthandler
import os
import signal
from collections.abc import Callable, Iterator

from shmvec.native.process_table import ProcessTable
from shmvec.processes.posix.pipes import pipe
from shmvec.system.segment import Descriptor

# The signals that schedulers send to warn or end a job.
JOB_SIGNALS = (
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM,
    signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU,
)  # fmt: skip
CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_HURRY = signal.SIGURG  # the observer sends this to the main thread, to make it hurry
# This signal is never sent. Registering it makes faulthandler install a handler that dumps stacks,
# and the observer calls that handler as a plain function.
_DUMP = signal.SIGWINCH

_kept_open: list[Descriptor] = []


def handle_signals(
    table: ProcessTable, worker: int, hurry: Callable[..., None], keeper: int
) -> None:
    """Installs a worker's signal handlers, and starts its observer (csrc/system/observer.h).

    `hurry` is called when the keeper asks the worker to hurry. It runs as Python's signal handlers
    do: between two bytecodes, or when a wait is interrupted. If the main thread is stuck in C,
    `hurry` runs on a new thread.

    `keeper` is a pid or 0. If it is a pid, the observer kills the worker once that process has
    died.
    """
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    for number in (*JOB_SIGNALS, signal.SIGCHLD, _DUMP):
        faulthandler.unregister(number)
        # Python cannot see the handlers that are installed in C below. An env that saves a handler
        # and later restores it gets the one that is set here. Otherwise the env would restore the
        # default action, which ends the process.
        signal.signal(number, table.on_job_signal if number in JOB_SIGNALS else signal.SIG_DFL)
    signal.signal(_HURRY, hurry)
    faulthandler.disable()
    _kept_open[:] = reader, writer = pipe()
    for end in (reader, writer):
        os.set_blocking(end.number, False)
    table.handle_signals(worker, reader.number, JOB_SIGNALS, CRASHES)
    # Only the thread that has crashed is dumped. Reading the frames of a running thread could crash
    # again.
    faulthandler.enable(writer.number, all_threads=False)
    faulthandler.register(_DUMP, writer.number, all_threads=True)
    table.observe(_DUMP, writer.number, keeper, _HURRY, hurry)


def own_descriptors() -> list[int]:
    return [each.number for each in _kept_open]


@contextlib.contextmanager
def job_signals_held() -> Iterator[None]:
    """Blocks the job signals while the caller forks.

    Python drops an exception that a signal handler raises while the fork's hooks run, so a Ctrl-C
    at that moment would be lost.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
