"""Workers that are processes, as their caller sees them: through a keeper and a process table."""

import contextlib
import logging
import os
import secrets
import select
import signal
import time
from collections.abc import Callable

import psutil
from gymnasium.vector.utils import clear_mpi_env_vars

from shmvec.errors import WorkerDiedError
from shmvec.processes import keeper, sweep
from shmvec.processes.child import ProcessConfig
from shmvec.processes.group import Program, WorkerStatus, describe_exit
from shmvec.processes.table import SharedProcessTable
from shmvec.system.resources import usable_cpus
from shmvec.system.segment import Descriptor, pipe
from shmvec.system.stdlib import start_unmanaged

logger = logging.getLogger("shmvec")

_KEEPER_GRACE = 1.5  # beyond the close timeout, for killing and sweeping


class KeptProcesses:
    """A WorkerGroup of the first `count` workers in `table`. Each runs `program(its number)`."""

    def __init__(
        self,
        table: SharedProcessTable,
        count: int,
        method: str,
        program: Callable[[int], Program],
        close_timeout: float,
    ) -> None:
        self.workers = range(count)
        self._table = table
        self._method = method
        self._marker = f"SHMVEC_WORKER_{secrets.token_hex(8).upper()}"
        self._line = Descriptor(-1)
        self._config: ProcessConfig | None = ProcessConfig(
            table=table,
            count=count,
            program=program,
            spawn=method == "spawn",
            marker=self._marker,
            caller=os.getpid(),
            threads=max(1, usable_cpus() // table.workers),
            close_timeout=close_timeout,
        )
        self._guard: keeper.Guard | None = None
        self._running_at_stop: list[int] = []
        self._last_statuses: list[WorkerStatus] = []

    def start(self) -> None:
        config, self._config = self._config, None
        # A byte in this pipe has the keeper look at the table, and its end shows that it is gone.
        listener, self._line = pipe()
        os.set_blocking(self._line.number, False)
        with contextlib.closing(listener), clear_mpi_env_vars():
            self._guard = start_unmanaged(
                self._method, "shmvec-keeper", keeper.guard, config, listener
            )

    def status(self, worker: int) -> WorkerStatus:
        if self._last_statuses:
            return self._last_statuses[worker]
        return WorkerStatus(*self._table.status(worker))

    def ended_workers(self) -> list[int]:
        if not self._table.stopping and self.has_keeper():
            return self._table.ended_workers()
        if cause := self._table.note(self._table.workers):
            raise WorkerDiedError(f"the workers have no keeper: {cause}")
        if self._method != "fork" and not self.status(0).pid:
            raise WorkerDiedError(
                "the workers could not start; their error is printed above. Under spawn and "
                "forkserver they import the main module, so it must create its envs under "
                '`if __name__ == "__main__":`'
            )
        raise WorkerDiedError("all workers are gone: a process that keeps them was killed")

    def has_keeper(self) -> bool:
        """Asks the pipe, since a caller that ignores SIGCHLD never hears of a child's end."""
        if self._line.number < 0:
            return False
        poll = select.poll()
        poll.register(self._line.number, select.POLLERR | select.POLLHUP)
        return not poll.poll(0)

    def last_words(self, worker: int) -> str:
        return self._table.note(worker)

    def kill(self, worker: int) -> None:
        self._table.request_kill(worker)
        self._wake_keeper()

    def restart(self, worker: int) -> None:
        self._table.request_restart(worker)
        self._wake_keeper()

    def _wake_keeper(self) -> None:
        with contextlib.suppress(OSError):  # it has been woken already, or is gone
            os.write(self._line.number, b"\0")

    def stop(self, timeout: float) -> None:
        self._running_at_stop = [w for w in self.workers if self.status(w).exit_code is None]
        self._deadline = time.monotonic() + timeout + _KEEPER_GRACE
        self._table.request_stop(timeout)
        self._wake_keeper()

    def join(self, name: Callable[[int], str]) -> None:
        try:
            if self._guard is not None:
                self._await_helpers(self._guard)
                self._log_endings(name)
        finally:
            self.disown()

    def disown(self) -> None:
        if not self._last_statuses:
            self._last_statuses = [
                status._replace(exit_code=-signal.SIGKILL) if status.exit_code is None else status
                for status in map(self.status, self.workers)
            ]
            self._line.close()
            del self._table, self._config, self._guard

    def _await_helpers(self, guard: keeper.Guard) -> None:
        def guard_runs() -> bool:
            return guard.poll() is None and psutil.pid_exists(guard.pid)

        if not _await(lambda: guard_runs() or self.has_keeper(), self._deadline):
            sweep.kill_group(guard.pid)  # the keeper is in it
            if guard_runs():  # it has not got as far as leading a group
                os.kill(guard.pid, signal.SIGKILL)
            _await(guard_runs, time.monotonic() + 0.2)
        if not self._table.swept:
            sweep.sweep_marked(self._marker)

    def _log_endings(self, name: Callable[[int], str]) -> None:
        for worker in self._running_at_stop:
            _, pid, code = self.status(worker)
            if not pid:
                continue
            if complaints := self.last_words(worker):
                logger.warning("%s", complaints)
            if code is None:
                logger.warning("%s was ended along with its keeper", name(worker))
            elif code == -signal.SIGKILL:
                message = "%s did not exit within %g s and was killed by SIGKILL"
                logger.warning(message, name(worker), self._table.close_timeout)
            else:
                level = logging.WARNING if code else logging.INFO
                logger.log(level, "%s %s", name(worker), describe_exit(code))


def _await(busy: Callable[[], bool], deadline: float) -> bool:
    """Whether it stopped being busy in time."""
    pause = 0.0005
    while busy():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(1.5 * pause, 0.02)
    return True
