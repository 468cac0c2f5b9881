"""The caller's hold on its guard and its keeper, on Linux and macOS."""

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
from shmvec.processes.posix.pipes import pipe
from shmvec.processes.posix.signals import job_signals_held
from shmvec.processes.threads import ThreadLimits
from shmvec.system import posix
from shmvec.system.opengl import has_used_opengl
from shmvec.system.resources import mapped_files, may_wait_for_a_thread
from shmvec.system.segment import Descriptor
from shmvec.system.stdlib_posix import start_unmanaged


class Helpers:
    """For the first `count` workers in `table`. `method` is one of multiprocessing's."""

    is_ticking = True  # whether the keeper's clock in the table should be going by now

    def __init__(self, table: ProcessTable, count: int, method: str) -> None:
        self._table = table
        self._count = count
        self._method = method
        self._marker = f"SHMVEC_WORKER_{secrets.token_hex(8).upper()}"
        self._line = Descriptor(-1)
        self._guard: Any = None  # it has `pid` and `poll()`
        self._left_behind: list[str] = []  # what the caller had going, and a fork does not copy

    def start(self, program: Callable[[int], Program]) -> None:
        """Raises EOFError or ConnectionError if the forkserver has died."""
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
        )
        with contextlib.ExitStack() as stack:
            stack.callback(config.terminal_lock.close)
            if self._method == "fork":
                config.threads.before_fork()
                config.inheritance.before_fork()
                flush_c_streams()  # or each worker would write what is in them again
            else:
                _check_working_directory(self._method)
            # Nothing is written to this pipe. Each side sees from it that the other is gone.
            listener, self._line = pipe()
            stack.callback(listener.close)
            with job_signals_held() if self._method == "fork" else contextlib.nullcontext():
                self._guard = start_unmanaged(
                    self._method, "shmvec-keeper", keeper.guard, config, listener
                )
        if self._method == "fork":
            going = {
                "CUDA": "/libcuda.so" in mapped_files(os.getpid()),
                "OpenGL": has_used_opengl(),
                # Only now, since OpenMP and OpenBLAS end their threads for a fork.
                "other threads": psutil.Process().num_threads() > 1,
            }
            self._left_behind = [name for name, found in going.items() if found]

    def has_keeper(self) -> bool:
        """Asks the pipe, since a caller that ignores SIGCHLD never hears of a child's end."""
        return self._line.number >= 0 and not wait([self._line.number], 0)

    def are_running(self) -> bool:
        """Whether any helper is."""
        return self._guard is not None and (self._guard_runs() or self.has_keeper())

    def wake_keeper(self) -> None:
        if self._guard and self.has_keeper():  # which is in the guard's group, and so keeps its id
            sweep.kill_group(self._guard.pid, signal.SIGCHLD)

    def kill(self) -> None:
        """Kills the helpers, when they no longer answer."""
        sweep.kill_group(self._guard.pid)  # the keeper is in it
        if self._guard_runs():  # it may not have got as far as leading a group
            os.kill(self._guard.pid, signal.SIGKILL)

    def sweep(self) -> None:
        """Ends what is left, when the helpers could not."""
        if self._guard is not None:
            sweep.sweep_marked(self._marker)

    def end_worker(self, pid: int, kill: bool) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL if kill else signal.SIGTERM)

    def advice(self, pid: int) -> str:
        """For a stuck worker. A fork leaves the other threads behind, so it may wait for one."""
        if not (self._left_behind and may_wait_for_a_thread(pid)):
            return ""
        return (
            f"The workers were forked from a process that had {' and '.join(self._left_behind)} "
            'going, which can hang them. The remedy is context="forkserver"; in ShmVecEnv, '
            'start_method="forkserver".'
        )

    def let_go(self) -> None:
        self._line.close()

    @staticmethod
    def describe_exit(code: int) -> str:
        """It continues a sentence about the process."""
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
