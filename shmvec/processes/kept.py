"""The caller's side of the worker processes, which it controls through a keeper.

The caller puts its requests into the process table, and the keeper answers there.
"""

import contextlib
import logging
import math
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, Protocol

from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector.utils import clear_mpi_env_vars

from shmvec.errors import WorkerDiedError
from shmvec.native.process_table import ProcessTable
from shmvec.processes.child import tidy_stack
from shmvec.processes.closing import Program
from shmvec.processes.host import Helpers
from shmvec.processes.keeping import TICK
from shmvec.processes.starting import WithoutMain, start_method
from shmvec.system.limits import limit_on_processes
from shmvec.system.stdlib import can_import_main, main_module_hidden

logger = logging.getLogger("shmvec")

_KEEPER_GRACE = 1.5  # the seconds that the keeper gets for killing workers and their programs
_SLOW_CLOSE = 5.0
_SILENT_KEEPER = 5.0  # the most seconds for which the keeper's clock may stand while it closes
_STACK_WAIT = 0.5
_SLOWEST_START = 60.0  # the most seconds that a keeper in a new interpreter may take to start
_KILLED = -9  # the exit code after SIGKILL


class WorkerStatus(NamedTuple):
    restarts: int
    pid: int  # 0 until the process has started
    exit_code: int | None  # None while it runs; negative for a signal


class Names(Protocol):
    """Gives the names by which log messages refer to a worker and to one of its parts."""

    def name(self, worker: int) -> str: ...

    def name_part(self, part: int) -> str: ...


class _Gone:
    """Stands for what `disown` has let go. A signal handler may close the envs during any call."""

    def __getattr__(self, name: str) -> NoReturn:
        raise ClosedEnvironmentError("the envs were closed during a call")


_GONE: Any = _Gone()


class KeptProcesses:
    """Starts, watches and ends the processes of the first `count` workers in `table`.

    `count` may be 0. Each process runs the Program that `program(worker)` returns.

    This class is all that the engine uses of the operating system's processes. Every request may be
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
        self._names = weakref.proxy(names)  # a weak reference, since `names` owns this object
        self._method = method = start_method(context)
        self._hides_main = isinstance(context, WithoutMain) or not can_import_main()
        self._program: Callable[[int], Program] | None = program  # None once `start` has run
        self._helpers = Helpers(table, count, method)
        # The workers that were still running when they were last told to exit.
        self._awaited: set[int] = set()
        self._last_statuses: list[WorkerStatus] | None = None  # set by `disown`

    def start(self) -> None:
        program, self._program = self._program, None
        if program is None or not self.workers:
            return
        hides = self._hides_main and self._method != "fork"
        with clear_mpi_env_vars(), main_module_hidden() if hides else contextlib.nullcontext():
            try:
                self._helpers.start(program)
            except (EOFError, ConnectionError) as error:
                raise _failed_start() from error

    def status(self, worker: int) -> WorkerStatus:
        if self._last_statuses:
            return self._last_statuses[worker]
        return WorkerStatus(*self._table.status(worker))

    def ended_workers(self) -> list[int]:
        """Returns the workers whose process has ended. A retired worker is restarted, not returned.

        Raises WorkerDiedError if the keeper has stopped, since all workers are then gone and none
        can be started again.
        """
        if not self.workers or (not self._table.stopping and self.has_keeper()):
            return [each for each in self._table.ended_workers() if not self._succeed(each)]
        if cause := self._table.note(self._table.workers):
            raise WorkerDiedError(f"the process that starts the workers has ended. {cause}")
        if self._method != "fork" and not self.status(0).pid:
            raise _failed_start()
        raise WorkerDiedError("all workers are gone: a process that keeps them was killed")

    def retire(self, worker: int, snapshot: int | None = None) -> None:
        """Has an idle worker close what it holds, and go on in a new process.

        With the number of a `snapshot`, that process is a copy of it.
        """
        runs = self.status(worker).exit_code is None
        self._awaited = self._awaited | {worker} if runs else self._awaited - {worker}
        self._table.request_retirement(worker, snapshot)
        self._succeed(worker)

    def _succeed(self, worker: int) -> bool:
        """If the worker's process has retired and ended, starts its successor and returns True."""
        table = self._table
        if self.status(worker).exit_code is None or table.stopping or not table.is_leaving(worker):
            return False
        if worker in self._awaited:
            self._log_ending(worker)
        table.request_restart(worker)
        self.wake_keeper()
        return True

    def reserve_snapshot(self) -> int | None:
        """Returns the number for a new snapshot, or None if there are too many."""
        table = self._table
        if (number := table.reserve_snapshot()) is None:
            for _ in _polling(lambda: bool(table.freed_snapshots()), _KEEPER_GRACE):
                pass
        return table.reserve_snapshot() if number is None else number

    def has_snapshot(self, number: int) -> bool:
        return self._last_statuses is None and number in self._table.snapshots()

    def free_snapshot(self, number: int) -> None:
        if self._last_statuses is None:
            self._table.free_snapshot(number)
            self.wake_keeper()

    def has_keeper(self) -> bool:
        return self._last_statuses is None and self._helpers.has_keeper()

    def describe_end(self, worker: int) -> str:
        """Returns how a worker has ended, followed by its crash's stack or the note that it left.

        The text continues a sentence whose subject is the worker, as in "exited with code 1".
        """
        _, pid, exit_code = self.status(worker)
        ending = Helpers.describe_exit(exit_code or 0) if pid else "has no process"
        return ". ".join(filter(None, (ending, self._last_words(worker))))

    def _last_words(self, worker: int) -> str:
        _, crashed, stack = self._table.stack(worker)
        return tidy_stack(stack) if crashed else self._table.note(worker)

    def stack(self, worker: int) -> str:
        """Returns the worker's present Python stack, and advice on what may have made it stall.

        Either part is left out if it cannot be had.
        """
        before, stack = self._table.stack(worker)[0], ""
        _, pid, exit_code = self.status(worker)
        if pid and exit_code is None:
            self._table.request_stack(worker)
            for _ in _polling(lambda: self._table.stack(worker)[0] == before, _STACK_WAIT):
                pass
            count, _, text = self._table.stack(worker)
            stack = tidy_stack(text) if count != before else ""
        return "\n".join(filter(None, (stack, self._helpers.advice(pid))))

    def is_stuck(self, worker: int, looks: list[Any], seconds: float) -> bool:
        """Whether the worker has waited for `seconds` for something that the fork has left behind.

        Call this repeatedly while one call is slow, with the same list `looks`, empty at first.
        """
        pid = self.status(worker).pid
        return bool(pid) and self._helpers.is_stuck(pid, looks, seconds, lambda: self.stack(worker))

    def is_paused(self, worker: int) -> bool:
        """Whether the worker is in a pause that must not count towards a timeout.

        The worker is then waiting for the user in a debugger, or to learn whether a signal was
        meant for the whole job.
        """
        return self._table.is_paused(worker)

    def uptime(self) -> float:
        """Returns the seconds on the keeper's clock, which stands while the job is suspended.

        The clock may be half a second behind.
        """
        return self._table.ticks * TICK

    def end(self, worker: int, kill: bool) -> None:
        """Ends the worker's process, if it has one: with SIGKILL if `kill`, else with SIGTERM."""
        _, pid, exit_code = self.status(worker)
        if pid and exit_code is None:
            if not kill:
                self._table.expect_termination(worker)
            self._helpers.end_worker(pid, kill)

    def wake_keeper(self) -> None:
        """Has the keeper act on a request in the table now, and not at its next tick."""
        if self._last_statuses is None:
            self._helpers.wake_keeper()

    def limit_call(self, worker: int, seconds: float) -> None:
        """Gives the call that the worker is running at most `seconds`, once it is told to stop."""
        self._table.limit_call(worker, seconds)

    def stop(self, timeout: float | None) -> None:
        """Tells the workers to exit, without waiting for them.

        A `timeout` replaces both the limit for each task of closing and the limit for all of them.
        """
        if self._last_statuses is not None:
            return
        if not self._table.stopping:
            self._awaited = {w for w in self.workers if self.status(w).exit_code is None}
        if timeout is not None:
            self._table.limit_closing(timeout, timeout)
        self._table.request_stop()
        self.wake_keeper()

    def join(self) -> None:
        """Waits, after `stop`, until no process is left. Logs how each worker ended."""
        if self._last_statuses is None and self.workers and self._program is None:
            self._await_helpers()
            for worker in sorted(self._awaited):
                self._log_ending(worker)
        self.disown()

    def disown(self) -> None:
        """Lets go of the processes without waiting, as a forked copy of the caller must."""
        if self._last_statuses is None:
            self._last_statuses = [
                status._replace(exit_code=_KILLED) if status.exit_code is None else status
                for status in map(self.status, self.workers)
            ]
            self._helpers.let_go()
            self._table, self._helpers, self._program = _GONE, _GONE, None

    def _await_helpers(self) -> None:
        """Waits for the helper processes to exit, and kills them if the keeper's clock stops.

        The workers are not timed here, because the keeper holds them to their limits.
        """
        helpers = self._helpers
        table, names, warned = self._table, self._names, False
        patience = min(_SILENT_KEEPER, table.close_timeout) + _KEEPER_GRACE
        ticks, last_tick = table.ticks, 0.0
        for waited in _polling(helpers.are_running):
            if waited > _SLOW_CLOSE and not warned:
                warned, tasks = True, table.tasks()
                slow = [
                    names.name_part(tasks[each] - 1) if tasks.get(each, 0) > 0 else names.name(each)
                    for each in self.workers
                    if self.status(each).exit_code is None
                ]
                message = "close() is waiting for %s, up to %g s each; Ctrl-C kills at once"
                logger.warning(message, ", ".join(slow[:16]) or "the keeper", table.close_timeout)
            if table.ticks != ticks or (not helpers.is_ticking and waited < _SLOWEST_START):
                ticks, last_tick = table.ticks, waited
            elif waited - last_tick > patience:
                helpers.kill()
                for _ in _polling(helpers.are_running, 0.2):
                    pass
                break
        if not table.swept:
            helpers.sweep()

    def _log_ending(self, worker: int) -> None:
        names, (_, pid, code) = self._names, self.status(worker)
        if not pid:
            return
        if complaints := self._last_words(worker):
            logger.warning("%s", complaints)
        limit, task = self._table.overran(worker)
        if code is None:
            logger.warning("%s was ended along with its keeper", names.name(worker))
        elif code == _KILLED and limit:
            message = "%s did not exit within %g s and was killed by SIGKILL%s"
            closing = f", while closing {names.name_part(task - 1)}" if task > 0 else ""
            logger.warning(message, names.name(worker), limit, closing)
        else:
            level = logging.WARNING if code else logging.INFO
            logger.log(level, "%s %s", names.name(worker), Helpers.describe_exit(code))


def _failed_start() -> WorkerDiedError:
    """Returns an error that lists the likely causes, since multiprocessing does not tell which."""
    return WorkerDiedError(
        "the workers could not start; their error is printed above. If it speaks of bootstrapping, "
        'create the envs under `if __name__ == "__main__":`, since spawn and forkserver import the '
        f"main module. If it is a BlockingIOError, {limit_on_processes()}"
    )


def _polling(busy: Callable[[], bool], limit: float = math.inf) -> Iterator[float]:
    """Sleeps in short pauses while `busy()`, for at most `limit` seconds.

    After each pause it yields the seconds waited so far. Time in which the job was suspended is
    left out.
    """
    waited, pause = 0.0, 0.0005
    while waited < limit and busy():
        start = time.monotonic()
        time.sleep(pause)
        pause = min(1.5 * pause, 0.02)
        yield (waited := waited + min(time.monotonic() - start, 0.1))
