"""What a keeper does on every system: it starts, reaps and times the workers, and ends them all."""

import abc
import time

from shmvec.native.process_table import ProcessTable
from shmvec.processes.child import cause_of_failure
from shmvec.processes.closing import Deadlines
from shmvec.processes.threads import ThreadLimits

TICK = 0.25  # the seconds between the keeper's checks on the caller, and ticks of its clock
_CLOSING_TICK = 0.02


class Keeper(abc.ABC):
    """The keeper's main loop, which looks after the first `count` workers in `table`.

    Each operating system has a subclass, which starts the processes and waits for them.
    """

    def __init__(self, table: ProcessTable, count: int) -> None:
        self._table = table
        self._count = count
        self._workers: dict[int, int] = {}  # the worker of each running process, by pid
        self._deadlines = Deadlines(table)
        self._last_round = self._last_tick = time.monotonic()

    def run(self, threads: ThreadLimits) -> None:
        """Does what the process table asks for, until the caller says to stop or is gone."""
        try:
            threads.apply()
            while not self._table.stopping:
                for worker in self._table.to_start(self._count):
                    self._start(worker)
                if not self._await_request(TICK):
                    break
                self._make_round()
        # The cause is written before the shutdown, because the caller reads it as soon as the
        # shutdown starts.
        except Exception as error:
            self._table.write_note(self._table.workers, cause_of_failure(error))
            raise
        finally:
            self._shut_down()

    @abc.abstractmethod
    def _launch(self, worker: int) -> int:
        """Starts the worker's process, and returns its pid."""

    @abc.abstractmethod
    def _await_request(self, seconds: float) -> bool:
        """Sleeps until a worker ends, until the caller makes a request, or for `seconds`.

        Returns False if the caller is gone, or on Linux and macOS if the guard is.
        """

    @abc.abstractmethod
    def _await_end(self, seconds: float) -> None:
        """Sleeps until a worker ends, or for `seconds`."""

    @abc.abstractmethod
    def _reap(self) -> None:
        """Records the workers that have ended, and drops them from `_workers`."""

    @abc.abstractmethod
    def _sweep(self) -> None:
        """Ends every process that is left."""

    def _start(self, worker: int) -> None:
        try:
            pid = self._launch(worker)
        except OSError as error:
            self._table.write_note(worker, cause_of_failure(error))
            self._table.record_start(worker, 0)
            self._table.record_end(worker, 1)
        else:
            self._workers[pid] = worker
            self._table.record_start(worker, pid)

    def _make_round(self) -> None:
        self._reap()
        now = time.monotonic()
        if now - self._last_tick >= TICK:
            self._last_tick = now
            self._table.tick()
        # A gap of more than two ticks means that the job was suspended, so no more than that
        # counts.
        self._deadlines.enforce(self._workers, min(now - self._last_round, 2 * TICK))
        self._last_round = now

    def _shut_down(self) -> None:
        self._table.request_stop()
        self._last_round = time.monotonic()
        self._make_round()
        while self._workers and not self._deadlines.has_given_up(self._workers):
            self._await_end(_CLOSING_TICK)
            self._make_round()
        self._sweep()
        self._table.record_sweep()
