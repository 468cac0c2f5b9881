"""What each signal means to a worker. csrc/system/signals.h has the handlers and the reasons."""

import contextlib
import faulthandler
import os
import signal
from collections.abc import Callable, Iterator

from shmvec.native.process_table import ProcessTable
from shmvec.system.segment import Descriptor, pipe

# What schedulers send to warn or end a job.
JOB_SIGNALS = (
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM,
    signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU,
)  # fmt: skip
CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
# A process that has no handler yet ignores these two.
HURRY = signal.SIGURG
STACK_REQUEST = signal.SIGWINCH

_kept_open: list[Descriptor] = []


def handle_signals(table: ProcessTable, worker: int, hurry: Callable[..., None]) -> None:
    """`hurry` runs inside whatever call is blocking or, if that call never yields, on a thread."""
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    for number in (*JOB_SIGNALS, signal.SIGCHLD):
        faulthandler.unregister(number)
        signal.signal(number, signal.SIG_DFL)
    signal.signal(HURRY, hurry)
    faulthandler.disable()
    faulthandler.unregister(STACK_REQUEST)
    _kept_open[:] = reader, writer = pipe()
    for end in (reader, writer):
        os.set_blocking(end.number, False)
    table.handle_signals(worker, reader.number, JOB_SIGNALS, CRASHES, STACK_REQUEST, hurry)
    # Only the thread that has the signal: reading the frames of one that runs could crash.
    faulthandler.enable(writer.number, all_threads=False)
    faulthandler.register(STACK_REQUEST, writer.number, all_threads=False, chain=True)


@contextlib.contextmanager
def job_signals_held() -> Iterator[None]:
    """For the caller's fork: Python drops what a handler raises while the fork's hooks run."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def tidy_stack(text: str) -> str:
    """The frames of faulthandler's output, down to where shmvec called the env."""
    frames = [line for line in text.splitlines() if line.startswith('  File "')]
    own = os.path.join("shmvec", "processes", "child.py")
    frames = frames[: next((i for i, line in enumerate(frames) if own in line), None)]
    return (
        "\n".join(["The worker's Python stack, most recent call first:", *frames]) if frames else ""
    )
