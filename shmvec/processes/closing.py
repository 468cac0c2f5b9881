"""How a worker closes what it holds, and how its keeper holds it to the time limits.

The worker goes through its tasks on its main thread, and shows each in the process table. The
keeper times each task, because the caller may be dead. It has one request, to hurry: the worker
then closes its other parts without waiting for the task. Shortly after a limit, it is killed.
"""

import contextlib
import gc
import io
import math
import os
import sys
import threading
import time
from collections.abc import Hashable, Iterable, Mapping
from logging.handlers import BufferingHandler
from typing import Any, Protocol

from shmvec.native.heap import objects_with_finalizers
from shmvec.native.process_table import ProcessTable
from shmvec.native.syscalls import flush_c_streams
from shmvec.system.host import host
from shmvec.system.stdlib import join_threads, run_exit_handlers

STUCK_SECONDS = 5.0  # for a step, reset or call that is under way when closing starts
_GRACE = 0.6  # for an overdue worker to turn to its next task

# While a worker closes its part k, it reports task number k + 1.
RUNNING, JOINING_THREADS, FINALIZING = 0, -1, -2


class Program(Protocol):
    """What a worker's process runs. It holds numbered parts, which are closed at the end."""

    def run(self) -> None:
        """Returns when the process table says to leave."""

    def open_parts(self) -> list[int]:
        """Those that are neither closed nor being closed."""

    def running_part(self) -> int | None: ...

    def close_part(self, part: int) -> str | None:
        """Closes it if nobody has yet. Returns what went wrong, if anything."""

    def let_go(self) -> None:
        """Drops every reference to the parts that are closed."""


class Shutdown:
    """The worker's side. `inherited` are the caller's files and log handlers, to be flushed."""

    def __init__(self, table: ProcessTable, worker: int, inherited: list[Any]) -> None:
        self.program: Program | None = None
        self._table = table
        self._worker = worker
        self._inherited = inherited
        self._task = RUNNING
        self._thread = threading.get_ident()  # that is in charge
        self._complaints: list[str] = []
        self._finalizing = False

    def run(self) -> None:
        self._close_parts(spared=None)
        self._begin(FINALIZING)
        self._let_go()
        # Otherwise an env has called sys.exit(), and its threads have not been told to end.
        if self._table.is_leaving(self._worker):
            self._begin(JOINING_THREADS)
            join_threads()
        self._finalize()

    def hurry(self, *_: object) -> None:
        """Closes the other parts. Then the task goes on if it has time left, or the worker ends."""
        if not self._table.take_hurry(self._worker) or self.program is None:
            return
        task, thread, self._thread = self._task, self._thread, threading.get_ident()
        self._close_parts(spared=self.program.running_part())
        if self._table.overran(self._worker)[0]:
            try:
                self._finalize()
            finally:
                host.kill(os.getpid())
        self._begin(task)
        self._thread = thread

    def _begin(self, task: int) -> None:
        while threading.get_ident() != self._thread:  # another has taken over meanwhile
            time.sleep(0.01)
        self._task = task
        self._table.begin_task(self._worker, task)

    def _close_parts(self, spared: int | None) -> None:
        assert self.program is not None
        for part in self.program.open_parts():
            if part != spared:
                self._begin(part + 1)
                if complaint := self.program.close_part(part):
                    self._complaints.append(complaint)
                    self._table.write_note(self._worker, "\n".join(self._complaints))

    def _let_go(self) -> None:
        """Files come first: the collector may close one before the buffer that writes to it."""
        assert self.program is not None
        flush(_open_files())
        self.program.let_go()
        gc.collect()

    def _finalize(self) -> None:
        """What the interpreter does at exit. A forked process would skip it, and in a spawned one
        the collector could close a file before the compressor that writes to it.
        """
        if self._finalizing:
            return
        self._finalizing = True
        self._begin(FINALIZING)
        run_exit_handlers()
        self._let_go()
        files, standard = _open_files(), [sys.stdout, sys.stderr]
        for file in files:
            # Closing gives a compressed file its end. Builtin ones have nothing more to write.
            if type(file).__module__ != "_io" and file not in standard:
                with contextlib.suppress(Exception):
                    file.close()
        flush([*files, *standard, *self._inherited])
        flush_c_streams()


def flush(buffers: list[Any]) -> None:
    for each in buffers:
        with contextlib.suppress(Exception):  # closed, or beyond help
            if isinstance(each, BufferingHandler) or each.writable():
                each.flush()


def _open_files() -> list[io.IOBase]:
    """Of this process. Those that it has inherited are frozen, and so not found here."""
    return [each for each in objects_with_finalizers() if issubclass(type(each), io.IOBase)]


class Deadlines:
    """The keeper's side."""

    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self._total = 0.0  # since the caller has asked
        self._was_stopping = False
        self._spent: dict[Hashable, float] = {}  # by process and task
        self._hurried: set[Hashable] = set()
        self._killed: dict[int, float] = {}  # when, by pid

    def enforce(self, workers: Mapping[int, int], elapsed: float) -> None:
        """`workers` are by pid, and `elapsed` is the time since the last call."""
        stopping, tasks = self._table.stopping, self._table.tasks()
        self._total += elapsed * self._was_stopping
        self._was_stopping = stopping
        for pid, worker in workers.items() if stopping or tasks else ():
            if (task := tasks.get(worker, RUNNING)) != RUNNING or stopping:
                self._judge(pid, worker, task, elapsed)

    def has_given_up(self, pids: Iterable[int]) -> bool:
        """A process in an uninterruptible system call outlasts SIGKILL."""
        return all(self._total - self._killed.get(pid, math.inf) > _GRACE for pid in pids)

    def _judge(self, pid: int, worker: int, task: int, elapsed: float) -> None:
        table, limit, bound = self._table, self._table.close_timeout, self._table.close_bound
        process = worker, table.status(worker)[0]  # a pid may come again
        spent = self._spent[process, task] = self._spent.get((process, task), -elapsed) + elapsed
        if task == RUNNING or not table.is_leaving(worker):
            limit = min(limit, STUCK_SECONDS)
        late, allowed = max((spent - limit, limit), (self._total - bound, bound))
        if late >= 0:
            table.record_overrun(worker, allowed)
        # Past the bound it is asked once, since asking in each task would cut each one short.
        occasion = process, task if self._total < bound else None, late >= 0
        if late >= (min(_GRACE, bound / 2) if limit else 0):
            host.kill(pid)
            self._killed.setdefault(pid, self._total)
        elif (late >= 0 or spent >= bound / 2) and occasion not in self._hurried:
            self._hurried.add(occasion)
            table.request_hurry(worker)
