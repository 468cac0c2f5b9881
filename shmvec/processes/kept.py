"""Workers that are processes, as their caller sees them: through a keeper and a process table."""

import contextlib
import logging
import math
import os
import secrets
import signal
import time
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from typing import Any, NamedTuple, Protocol

import psutil
from gymnasium.vector.utils import clear_mpi_env_vars

from shmvec.errors import WorkerDiedError
from shmvec.native.process_table import ProcessTable
from shmvec.native.syscalls import flush_c_streams
from shmvec.processes.posix import keeper, sweep
from shmvec.processes.child import ProcessConfig
from shmvec.processes.closing import STUCK_SECONDS, Program
from shmvec.processes.posix.inheritance import Inheritance
from shmvec.processes.posix.signals import job_signals_held, tidy_stack
from shmvec.processes.starting import WithoutMain, start_method
from shmvec.processes.threads import ThreadLimits
from shmvec.system.limits import limit_on_processes
from shmvec.system.opengl import has_used_opengl
from shmvec.system.resources import mapped_files, may_wait_for_a_thread
from shmvec.system.segment import Descriptor, pipe
from shmvec.system.stdlib import can_import_main, main_module_hidden, start_unmanaged

logger = logging.getLogger("shmvec")

_KEEPER_GRACE = 1.5  # for killing and sweeping
_SLOW_CLOSE = 5.0
_STACK_WAIT = 0.5


class WorkerStatus(NamedTuple):
    restarts: int
    pid: int  # 0 until the process has started
    exit_code: int | None  # None while it runs; negative for a signal


class Names(Protocol):
    """For the log."""

    def name(self, worker: int) -> str: ...

    def name_part(self, part: int) -> str: ...


class KeptProcesses:
    """The first `count` workers in `table`, which may be none. Each runs `program(its number)`.

    This is all that the engine asks of the operating system's processes. Every request may be
    repeated without harm.
    """

    def __init__(
        self,
        table: ProcessTable,
        count: int,
        context: Any,
        program: Callable[[int], Program],
        names: Names,
    ) -> None:
        self.workers = range(count)
        self._table = table
        self._names = weakref.proxy(names)  # which own this object
        self._method = method = start_method(context)
        self._hides_main = isinstance(context, WithoutMain) or not can_import_main()
        self._marker = f"SHMVEC_WORKER_{secrets.token_hex(8).upper()}"
        self._line = Descriptor(-1)
        self._config: ProcessConfig | None = ProcessConfig(
            table=table,
            count=count,
            program=program,
            spawn=method == "spawn",
            marker=self._marker,
            caller=os.getpid(),
            threads=ThreadLimits(table.workers),
            inheritance=Inheritance(),
        )
        self._guard: Any = None  # it has `pid` and `poll()`
        self._left_behind: list[str] = []  # what the caller had going, and a fork does not copy
        self._awaited: set[int] = set()  # the workers that ran when they were last told to exit
        self._last_statuses: list[WorkerStatus] | None = None  # once it has let go

    def start(self) -> None:
        config, self._config = self._config, None
        if config is None or not self.workers:
            return
        meanwhile: Any = main_module_hidden() if self._hides_main else contextlib.nullcontext()
        if self._method == "fork":
            meanwhile = job_signals_held()
            config.threads.before_fork()
            config.inheritance.before_fork()
            flush_c_streams()  # or each worker would write what is in them again
        else:
            _check_working_directory(self._method)
        # Nothing is written to this pipe. Each side sees from it that the other is gone.
        listener, self._line = pipe()
        with contextlib.closing(listener), clear_mpi_env_vars(), meanwhile:
            try:
                self._guard = start_unmanaged(
                    self._method, "shmvec-keeper", keeper.guard, config, listener
                )
            except (EOFError, ConnectionError) as error:  # the forkserver has died
                raise _failed_start() from error
        if self._method == "fork":
            going = {
                "CUDA": "/libcuda.so" in mapped_files(os.getpid()),
                "OpenGL": has_used_opengl(),
                # Only now, since OpenMP and OpenBLAS end their threads for a fork.
                "other threads": psutil.Process().num_threads() > 1,
            }
            self._left_behind = [name for name, found in going.items() if found]

    def status(self, worker: int) -> WorkerStatus:
        if self._last_statuses:
            return self._last_statuses[worker]
        return WorkerStatus(*self._table.status(worker))

    def ended_workers(self) -> list[int]:
        """Raises WorkerDiedError if all are gone, and none can be started again."""
        if not self.workers or (not self._table.stopping and self.has_keeper()):
            return [each for each in self._table.ended_workers() if not self._succeed(each)]
        if cause := self._table.note(self._table.workers):
            raise WorkerDiedError(f"the process that starts the workers has ended. {cause}")
        if self._method != "fork" and not self.status(0).pid:
            raise _failed_start()
        raise WorkerDiedError("all workers are gone: a process that keeps them was killed")

    def retire(self, worker: int) -> None:
        """Has an idle worker close what it holds, and go on in a new process."""
        runs = self.status(worker).exit_code is None
        self._awaited = self._awaited | {worker} if runs else self._awaited - {worker}
        self._table.request_retirement(worker)
        self._succeed(worker)

    def _succeed(self, worker: int) -> bool:
        """If the worker's process has ended in retirement, starts the next and returns True."""
        table = self._table
        if self.status(worker).exit_code is None or table.stopping or not table.is_leaving(worker):
            return False
        if worker in self._awaited:
            self._log_ending(worker)
        table.request_restart(worker)
        self.wake_keeper()
        return True

    def has_keeper(self) -> bool:
        """Asks the pipe, since a caller that ignores SIGCHLD never hears of a child's end."""
        return self._line.number >= 0 and not wait([self._line.number], 0)

    def describe_end(self, worker: int) -> str:
        """How a worker has ended, and what it had to say. This continues a sentence about it."""
        _, pid, exit_code = self.status(worker)
        ending = _describe_exit(exit_code or 0) if pid else "has no process"
        return ". ".join(filter(None, (ending, self._last_words(worker))))

    def _last_words(self, worker: int) -> str:
        _, crashed, stack = self._table.stack(worker)
        return tidy_stack(stack) if crashed else self._table.note(worker)

    def stack(self, worker: int) -> str:
        """Where a worker is now, and what may have put it there. Empty if it cannot say."""
        before, stack = self._table.stack(worker)[0], ""
        _, pid, exit_code = self.status(worker)
        if pid and exit_code is None:
            self._table.request_stack(worker)
            for _ in _polling(lambda: self._table.stack(worker)[0] == before, _STACK_WAIT):
                pass
            count, _, text = self._table.stack(worker)
            stack = tidy_stack(text) if count != before else ""
        return "\n".join(filter(None, (stack, self._advice_on_fork(pid))))

    def _advice_on_fork(self, pid: int) -> str:
        """A fork leaves the other threads behind, so the hang that it causes is a wait for one."""
        if not (self._left_behind and may_wait_for_a_thread(pid)):
            return ""
        return (
            f"The workers were forked from a process that had {' and '.join(self._left_behind)} "
            'going, which can hang them. The remedy is context="forkserver"; in ShmVecEnv, '
            'start_method="forkserver".'
        )

    def is_paused(self, worker: int) -> bool:
        """Whether it waits for the user, which is no reason for a timeout."""
        return self._table.is_paused(worker)

    def uptime(self) -> float:
        """A clock that may be half a second behind, but stands while the job is suspended."""
        return self._table.ticks * keeper.TICK

    def send_signal(self, worker: int, number: int) -> None:
        """To this worker alone, if it has a process."""
        _, pid, exit_code = self.status(worker)
        if not pid or exit_code is not None:
            return
        if number == signal.SIGTERM:
            self._table.expect_termination(worker)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    def wake_keeper(self) -> None:
        """Has it act on a request in the table now, and not at its next tick."""
        if self._guard and self.has_keeper():  # which is in the guard's group, and so keeps its id
            sweep.kill_group(self._guard.pid, signal.SIGCHLD)

    def stop(self, timeout: float | None) -> None:
        """Tells the workers to exit. `timeout` replaces both of the table's limits."""
        if self._last_statuses is not None:
            return
        if not self._table.stopping:
            self._awaited = {w for w in self.workers if self.status(w).exit_code is None}
        if timeout is not None:
            self._table.limit_closing(timeout, timeout)
        self._table.request_stop()
        self.wake_keeper()

    def join(self) -> None:
        """After `stop`, returns when nothing is left. Logs how each worker ended."""
        if self._last_statuses is None and self._guard is not None:
            self._await_helpers(self._guard)
            for worker in sorted(self._awaited):
                self._log_ending(worker)
        self.disown()

    def disown(self) -> None:
        """Lets go without waiting, as a forked copy of the caller must."""
        if self._last_statuses is None:
            self._last_statuses = [
                status._replace(exit_code=-signal.SIGKILL) if status.exit_code is None else status
                for status in map(self.status, self.workers)
            ]
            self._line.close()
            del self._table, self._config, self._guard

    def _await_helpers(self, guard: Any) -> None:
        """The keeper holds the workers to their limits. This only gives up on the keeper itself."""

        def guard_runs() -> bool:
            return guard.poll() is None and psutil.pid_exists(guard.pid)

        table, names, warned = self._table, self._names, False
        patience = min(STUCK_SECONDS, table.close_timeout) + _KEEPER_GRACE
        ticks, last_tick = table.ticks, 0.0
        for waited in _polling(lambda: guard_runs() or self.has_keeper()):
            if waited > _SLOW_CLOSE and not warned and (tasks := table.tasks()):
                warned = True
                slow = [
                    names.name_part(t - 1) if t > 0 else names.name(w) for w, t in tasks.items()
                ]
                message = "close() is waiting for %s, up to %g s each; Ctrl-C kills at once"
                logger.warning(message, ", ".join(slow[:16]), table.close_timeout)
            if table.ticks != ticks:
                ticks, last_tick = table.ticks, waited
            elif waited - last_tick > patience:
                sweep.kill_group(guard.pid)  # the keeper is in it
                if guard_runs():  # it may not have got as far as leading a group
                    os.kill(guard.pid, signal.SIGKILL)
                for _ in _polling(guard_runs, 0.2):
                    pass
                break
        if not table.swept:
            sweep.sweep_marked(self._marker)

    def _log_ending(self, worker: int) -> None:
        names, (_, pid, code) = self._names, self.status(worker)
        if not pid:
            return
        if complaints := self._last_words(worker):
            logger.warning("%s", complaints)
        limit, task = self._table.overran(worker)
        if code is None:
            logger.warning("%s was ended along with its keeper", names.name(worker))
        elif code == -signal.SIGKILL and limit:
            message = "%s did not exit within %g s and was killed by SIGKILL%s"
            closing = f", while closing {names.name_part(task - 1)}" if task > 0 else ""
            logger.warning(message, names.name(worker), limit, closing)
        else:
            level = logging.WARNING if code else logging.INFO
            logger.log(level, "%s %s", names.name(worker), _describe_exit(code))


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def _check_working_directory(method: str) -> None:
    try:
        os.stat(os.path.join(os.getcwd(), os.curdir))
    except OSError as error:
        problem = f"under {method}, the workers must be able to enter the working directory"
        remedy = 'Change to another, or use context="fork"'
        raise OSError(error.errno, f"{error.strerror}: {problem}. {remedy}") from None


def _failed_start() -> WorkerDiedError:
    """Multiprocessing does not tell why."""
    return WorkerDiedError(
        "the workers could not start; their error is printed above. If it speaks of bootstrapping, "
        'create the envs under `if __name__ == "__main__":`, since spawn and forkserver import the '
        f"main module. If it is a BlockingIOError, {limit_on_processes()}"
    )


def _polling(busy: Callable[[], bool], limit: float = math.inf) -> Iterator[float]:
    """Sleeps while `busy()`, and yields the seconds so far. A suspension of the job is left out."""
    waited, pause = 0.0, 0.0005
    while waited < limit and busy():
        start = time.monotonic()
        time.sleep(pause)
        pause = min(1.5 * pause, 0.02)
        yield (waited := waited + min(time.monotonic() - start, 0.1))
