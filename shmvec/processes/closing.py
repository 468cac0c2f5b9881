"""How a worker closes what it holds, and how its keeper holds it to the time limits.

The worker goes through its tasks on its main thread, and shows each in the process table. The
keeper times each task on its own. When one is overdue, the worker does the rest inside the call
that blocks, and kills itself. The keeper does the timing because the caller may be dead.
"""

import contextlib
import gc
import io
import math
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any

from shmvec.native.heap import objects_with_finalizers
from shmvec.native.process_table import ProcessTable
from shmvec.native.syscalls import flush_c_streams
from shmvec.processes.group import Program
from shmvec.processes.inheritance import Inheritance
from shmvec.processes.signals import HURRY
from shmvec.system.stdlib import join_threads, run_exit_handlers

STUCK_SECONDS = 5.0  # for a step, reset or call that is under way when closing starts
_GRACE = 0.6  # for an overdue worker to turn to its next task

# Task k + 1 is closing part k.
RUNNING, JOINING_THREADS, FINALIZING, _ALL = 0, -1, -2, -3


class Urgency(IntEnum):
    NONE = 0
    CLOSE_THE_REST = 1  # one task has used half of the time that there is for all
    OVERDUE = 2
    IGNORED = 3  # the main thread has not answered, so another takes over


class Shutdown:
    """The worker's side."""

    def __init__(
        self, table: ProcessTable, worker: int, forked: bool, inherited: Inheritance
    ) -> None:
        self.program: Program | None = None
        self._table = table
        self._worker = worker
        self._forked = forked
        self._inherited = inherited
        self._task = RUNNING
        self._thread = threading.get_ident()  # that is in charge
        self._complaints: list[str] = []
        self._finalizing = False

    def run(self) -> None:
        self._close_parts(spared=None)
        self._begin(FINALIZING)
        self._let_go()
        if self._table.stopping:  # or an env has called sys.exit(), and its threads are not told
            self._begin(JOINING_THREADS)
            join_threads()
        self._finalize()

    def hurry(self, *_: object) -> None:
        if not (urgency := self._table.take_urgency(self._worker)) or self.program is None:
            return
        interrupted, self._thread = self._task, threading.get_ident()
        self._close_parts(spared=self.program.running_part())
        if urgency == Urgency.CLOSE_THE_REST:
            self._begin(interrupted)
            return
        try:
            self._finalize()
        finally:
            os.kill(os.getpid(), signal.SIGKILL)

    def _begin(self, task: int) -> None:
        while threading.get_ident() != self._thread:  # it has come back too late
            time.sleep(1)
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
        _flush(_open_files())
        self.program.let_go()
        gc.collect()

    def _finalize(self) -> None:
        """What the interpreter does at exit, and a forked process would skip."""
        if self._finalizing:
            return
        self._finalizing = True
        self._begin(FINALIZING)
        run_exit_handlers()
        self._let_go()
        files = _open_files()
        for file in files:
            # Closing gives a compressed file its end. Builtin ones have nothing more to write.
            if self._forked and type(file).__module__ != "_io" and file not in _standard_streams():
                with contextlib.suppress(Exception):
                    file.close()
        _flush([*files, *_standard_streams()])
        self._inherited.flush()
        flush_c_streams()


def _open_files() -> list[io.IOBase]:
    """Of this process. Those that it has inherited are frozen, and so not found here."""
    return [each for each in objects_with_finalizers() if issubclass(type(each), io.IOBase)]


def _standard_streams() -> list[Any]:
    return [sys.stdout, sys.stderr]


def _flush(files: list[Any]) -> None:
    for file in files:
        with contextlib.suppress(Exception):  # closed, for reading, or beyond help
            if file.writable():
                file.flush()


class Deadlines:
    """The keeper's side. `close_timeout` is for when the caller has not said."""

    def __init__(self, table: ProcessTable, close_timeout: float) -> None:
        self._table = table
        self._close_timeout = close_timeout
        self._total = 0.0  # since the caller has asked
        self._was_stopping = False
        self._spent: dict[int, dict[int, float]] = defaultdict(dict)  # by pid and task
        self._urged: dict[int, dict[int, Urgency]] = defaultdict(dict)
        self._killed: dict[int, float] = {}  # when

    def enforce(self, workers: Mapping[int, int], elapsed: float) -> None:
        """`workers` are by pid, and `elapsed` is the time since the last call."""
        stopping, tasks = self._table.stopping, self._table.tasks()
        self._total += elapsed * self._was_stopping
        self._was_stopping = stopping
        for pid, worker in workers.items() if stopping or tasks else ():
            if (task := tasks.get(worker, RUNNING)) != RUNNING or stopping:
                spent = self._spent[pid]
                spent[task] = spent[task] + elapsed if task in spent else 0.0
                self._judge(pid, worker, task, spent[task])

    def has_given_up(self, pids: Iterable[int]) -> bool:
        """A process in an uninterruptible system call outlasts SIGKILL."""
        return all(self._total - self._killed.get(pid, math.inf) > _GRACE for pid in pids)

    def forget(self, pid: int) -> None:
        self._killed.pop(pid, None)
        self._spent.pop(pid, None)
        self._urged.pop(pid, None)

    def _judge(self, pid: int, worker: int, task: int, spent: float) -> None:
        table = self._table
        limit, bound = self._close_timeout, math.inf
        if table.stopping:
            limit, bound = table.close_timeout, table.close_bound
        if task == RUNNING or not table.stopping:
            limit = min(limit, STUCK_SECONDS)
        late, allowed = max((spent - limit, limit), (self._total - bound, bound))
        grace = min(_GRACE, bound / 2) if limit else 0
        if late >= grace:
            table.urge(worker, Urgency.NONE, allowed)
            os.kill(pid, signal.SIGKILL)
            self._killed.setdefault(pid, self._total)
            return
        if self._total >= bound:
            task = _ALL  # urged once, since urging each task that follows would cut it short
        before = self._urged[pid].get(task, Urgency.NONE)
        if before == Urgency.OVERDUE and late >= grace / 3:
            self._urged[pid][task] = Urgency.IGNORED
            table.request_take_over(worker)
        elif late >= 0 or spent >= bound / 2:
            urgency = Urgency.OVERDUE if late >= 0 else Urgency.CLOSE_THE_REST
            if urgency > before:
                self._urged[pid][task] = urgency
                table.urge(worker, urgency, allowed if late >= 0 else 0)
                os.kill(pid, HURRY)
