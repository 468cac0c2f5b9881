"""How the caller starts and controls its guard and its keeper, on Linux and macOS."""

import contextlib
import os
import secrets
import signal
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

import psutil

from shmvec.native.process_table import ProcessTable
from shmvec.native.syscalls import flush_c_streams
from shmvec.processes.closing import Program
from shmvec.processes.posix import keeper, sweep
from shmvec.processes.posix.child import ProcessConfig
from shmvec.processes.posix.inheritance import Inheritance
from shmvec.processes.posix.inheritance.threads import Hangs
from shmvec.processes.posix.pipes import pipe
from shmvec.processes.posix.signals import job_signals_held
from shmvec.processes.threads import ThreadLimits
from shmvec.system import posix
from shmvec.system.segment import Descriptor
from shmvec.system.stdlib_posix import own_temporary_folder, start_unmanaged


class PosixHelpers:
    """The guard and the keeper, which look after the first `count` workers in `table`.

    `method` is one of multiprocessing's start methods.
    """

    is_ticking = True  # whether the keeper's clock in the table should be running by now

    def __init__(self, table: ProcessTable, count: int, method: str) -> None:
        self._table = table
        self._count = count
        self._method = method
        self._marker = f"SHMVEC_WORKER_{secrets.token_hex(8).upper()}"
        self._line = Descriptor(-1)
        self._guard: Any = None  # the guard's process, which has `pid` and `poll()`
        self._hangs: Hangs | None = None

    def start(self, program: Callable[[int], Program]) -> None:
        """Starts the guard, which starts the keeper.

        Raises EOFError or ConnectionError if the forkserver has died.
        """
        config = ProcessConfig(
            table=self._table,
            count=self._count,
            program=program,
            spawn=self._method == "spawn",
            marker=self._marker,
            caller=os.getpid(),
            terminal_lock=Descriptor(posix.open_sparse_file(b"shmvec-terminal")),
            threads=ThreadLimits(self._table.workers),
            inheritance=Inheritance(),
            folder=own_temporary_folder() if self._method == "forkserver" else None,
        )
        with contextlib.ExitStack() as stack:
            stack.callback(config.terminal_lock.close)
            if self._method == "fork":
                config.threads.before_fork()
                config.inheritance.in_caller()
                flush_c_streams()  # or each worker would write the buffered output again
            else:
                _check_working_directory(self._method)
            # Nothing is written to this pipe. The caller and the keeper each hold one end, and see
            # that the other process is gone when its end closes.
            listener, self._line = pipe()
            stack.callback(listener.close)
            with job_signals_held() if self._method == "fork" else contextlib.nullcontext():
                self._guard = start_unmanaged(
                    self._method, "shmvec-keeper", keeper.guard, config, listener
                )
        self._hangs = Hangs(self._method)

    def has_keeper(self) -> bool:
        """Whether the keeper is alive, judged by whether its end of the pipe is open.

        The pipe is used because a caller that ignores SIGCHLD never hears of a child's end.
        """
        return self._line.number >= 0 and not wait([self._line.number], 0)

    def are_running(self) -> bool:
        """Whether the guard or the keeper is still running."""
        return self._guard is not None and (self._guard_runs() or self.has_keeper())

    def wake_keeper(self) -> None:
        # The keeper is in the guard's process group. So while the keeper lives, the group's id
        # cannot have been reused.
        if self._guard and self.has_keeper():
            sweep.kill_group(self._guard.pid, signal.SIGCHLD)

    def kill(self) -> None:
        """Kills the helpers, when they no longer answer."""
        sweep.kill_group(self._guard.pid)  # the keeper is in the guard's group
        if self._guard_runs():  # the guard may not have made its own group yet
            os.kill(self._guard.pid, signal.SIGKILL)

    def sweep(self) -> None:
        """Ends the processes that are left, in case the helpers could not."""
        if self._guard is not None:
            sweep.sweep_marked(self._marker)

    def end_worker(self, pid: int, kill: bool) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL if kill else signal.SIGTERM)

    def advice(self, pid: int) -> str:
        """Returns advice for a slow worker, if the fork may be the cause."""
        return self._hangs.advice(pid) if self._hangs else ""

    def is_stuck(self, pid: int, looks: list[Any], seconds: float, stack: Any) -> bool:
        """See `Hangs.is_stuck`."""
        return self._hangs is not None and self._hangs.is_stuck(pid, looks, seconds, stack)

    def let_go(self) -> None:
        self._line.close()

    @staticmethod
    def describe_exit(code: int) -> str:
        """Returns words that continue a sentence about a process, such as "exited with code 1"."""
        if code >= 0:
            return f"exited with code {code}"
        names = {member.value: member.name for member in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}"

    def _guard_runs(self) -> bool:
        return self._guard.poll() is None and psutil.pid_exists(self._guard.pid)


def _check_working_directory(method: str) -> None:
    try:
        os.stat(os.path.join(os.getcwd(), os.curdir))
    except OSError as error:
        problem = f"under {method}, the workers must be able to enter the working directory"
        remedy = 'Change to another, or use context="fork"'
        raise OSError(error.errno, f"{error.strerror}: {problem}. {remedy}") from None
