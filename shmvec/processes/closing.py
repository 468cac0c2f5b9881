"""How a worker closes what it holds, and how its keeper enforces the time limits on that.

Closing is a series of tasks: finishing the call under way, closing each part, joining threads, and
finalising. The worker goes through them on its main thread, and shows the present one in the
process table. The keeper times each task, because the caller may be dead.

The keeper can ask a slow worker to hurry. The worker then closes its other parts without waiting
for the present task. Shortly after a limit has passed, the keeper kills the worker.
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
from logging.handlers import BufferingHandler, MemoryHandler
from typing import Any, Protocol

from shmvec.native.heap import objects_with_finalizers
from shmvec.native.process_table import ProcessTable
from shmvec.native.syscalls import flush_c_streams
from shmvec.system.host import host
from shmvec.system.stdlib import join_threads, log_handlers, run_exit_handlers

_GRACE = 0.6  # the seconds that an overdue worker gets to turn to its next task

# While a worker closes its part k, it reports task number k + 1.
RUNNING, JOINING_THREADS, FINALIZING = 0, -1, -2


class Program(Protocol):
    """What a worker's process runs. It holds numbered parts, which are closed at the end.

    In an engine's worker, the parts are the envs.
    """

    def run(self) -> None:
        """Does the worker's work, and returns when the process table tells the worker to exit."""

    def open_parts(self) -> list[int]:
        """Returns the parts that are neither closed nor being closed."""

    def running_part(self) -> int | None: ...

    def close_part(self, part: int) -> str | None:
        """Closes the part unless it is closed already. Returns what went wrong, if anything."""

    def let_go(self) -> None:
        """Drops every reference to the parts that are closed."""

    def run_as(self, worker: int, forks: "Forks") -> None:
        """Readies the program to run as `worker`, in its first process or in a snapshot's copy."""


class Forks:
    """What a program needs of its process for snapshots. This base is for one that takes none."""

    @property
    def follows_calls(self) -> bool:
        """Whether `begin_call` and `end_call` are due, as they are from a first snapshot on."""
        return False

    def take_snapshot(self, number: int) -> None:
        raise NotImplementedError

    def random_sources(self) -> list[Any]:
        """Returns the process's random generators, and the spaces and envs that make their own."""
        raise NotImplementedError

    def begin_call(self, is_step: bool) -> None:
        """Precedes a call of an env. A reset counts as a step."""

    def end_call(self, has_failed: bool) -> str | None:
        """Follows a call of an env. Returns why files were refused to it."""
        return None

    def note_closing(self) -> None:
        """What the process removes from now on, its snapshots and their copies may still need."""

    def note_new_start(self) -> None:
        """The process is no longer closing, and its next env has no snapshot."""


class Inherited:
    """The caller's files that a worker has copies of. This base is for a worker that has none."""

    def holds(self, file: Any) -> bool:
        return False

    def finish(self) -> list[str]:
        """Writes what the worker has added to the files. Returns what has gone wrong."""
        return []


class Shutdown:
    """The worker's side of closing: it closes the program's parts, and finalises the process."""

    def __init__(self, table: ProcessTable, worker: int, inherited: Inherited) -> None:
        self.program: Program | None = None
        self.forks = Forks()
        self._table = table
        self._worker = worker
        self._inherited = inherited
        self._task = RUNNING
        self._thread = threading.get_ident()  # the thread that is in charge of closing
        self._complaints: list[str] = []
        self._finalizing = False

    def run(self) -> None:
        self._close_parts(spared=None)
        self._begin(FINALIZING)
        self._let_go()
        # If the worker was not told to exit, an env has called sys.exit(). The env's threads have
        # then not been told to end, so they are not waited for.
        if self._table.is_leaving(self._worker):
            self._begin(JOINING_THREADS)
            join_threads()
        self._finalize()

    def flush_files(self) -> list[io.IOBase]:
        """Writes what this process has buffered. Returns the file objects that it has made."""
        handlers = [each for each in log_handlers() if isinstance(each, MemoryHandler)]
        flush([each for each in reversed(handlers) if each.flushOnClose])  # targets are older
        flush(files := self._open_files())
        self._inherited.finish()
        flush([sys.stdout, sys.stderr])
        flush_c_streams()
        return files

    def hurry(self, *_: object) -> None:
        """Answers the keeper's request to hurry, by closing the parts that are not in use.

        Afterwards the interrupted task goes on if it has time left. Otherwise the worker ends.
        """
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
        while threading.get_ident() != self._thread:  # another thread has taken over, in `hurry`
            time.sleep(0.01)
        self._task = task
        self._table.begin_task(self._worker, task)

    def _close_parts(self, spared: int | None) -> None:
        assert self.program is not None
        self.forks.note_closing()
        for part in self.program.open_parts():
            if part != spared:
                self._begin(part + 1)
                complaint = self.program.close_part(part)
                self._complain(complaint, self.forks.end_call(bool(complaint)))

    def _complain(self, *complaints: str | None) -> None:
        self._complaints += filter(None, complaints)
        if self._complaints:
            self._table.write_note(self._worker, "\n".join(self._complaints))

    def _open_files(self) -> list[io.IOBase]:
        """Returns the file objects that this process has made."""
        files = (each for each in objects_with_finalizers() if issubclass(type(each), io.IOBase))
        return [each for each in files if not self._inherited.holds(each)]

    def _let_go(self) -> None:
        """Flushes the open files, and then frees the closed parts.

        The flush comes first, because the garbage collector may close a file before the buffer that
        writes to it.
        """
        assert self.program is not None
        flush(self._open_files())
        self.program.let_go()
        gc.collect()

    def _finalize(self) -> None:
        """Does what the interpreter does at exit: runs the exit handlers, and closes the files.

        A forked process would skip all that. In a spawned process, the garbage collector could
        close a file before the compressor that writes to it.
        """
        if self._finalizing:
            return
        self._finalizing = True
        self._begin(FINALIZING)
        run_exit_handlers()
        self._let_go()
        files, standard = self._open_files(), [sys.stdout, sys.stderr]
        for file in files:
            # A compressed file is complete only once it is closed. A builtin file only needs the
            # flush below.
            if type(file).__module__ != "_io" and file not in standard:
                with contextlib.suppress(Exception):
                    file.close()
        flush(files)
        self._complain(*self._inherited.finish(), self.forks.end_call(False))
        flush(standard)
        flush_c_streams()


def flush(buffers: list[Any]) -> None:
    """Text goes first, since the buffer below it may have only the start of a record."""
    for each in sorted(buffers, key=lambda each: not isinstance(each, io.TextIOBase)):
        with contextlib.suppress(Exception):  # the buffer is closed, or cannot be written
            if isinstance(each, BufferingHandler) or each.writable():
                each.flush()


class Deadlines:
    """The keeper's side of closing: it times each worker's tasks, and hurries or kills the worker.

    The process table has two limits: `close_timeout` for each task, and `close_bound` for all of
    the closing. The call that is under way may have a shorter limit of its own.
    """

    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self._total = 0.0  # the seconds since the workers were told to stop
        self._was_stopping = False
        self._spent: dict[Hashable, float] = {}  # the seconds spent, by process and task
        self._hurried: set[Hashable] = set()
        self._killed: dict[int, float] = {}  # the value of `_total` at the kill, by pid

    def enforce(self, workers: Mapping[int, int], elapsed: float) -> None:
        """Hurries or kills the workers that are late.

        `workers` maps each pid to its worker, and `elapsed` is the seconds since the last call.
        """
        stopping, tasks = self._table.stopping, self._table.tasks()
        self._total += elapsed * self._was_stopping
        self._was_stopping = stopping
        for pid, worker in workers.items() if stopping or tasks else ():
            if (task := tasks.get(worker, RUNNING)) != RUNNING or stopping:
                self._judge(pid, worker, task, elapsed)

    def has_given_up(self, pids: Iterable[int]) -> bool:
        """Whether all of `pids` were killed a while ago, so that waiting longer is of no use.

        A process in an uninterruptible system call outlasts SIGKILL.
        """
        return all(self._total - self._killed.get(pid, math.inf) > _GRACE for pid in pids)

    def _judge(self, pid: int, worker: int, task: int, elapsed: float) -> None:
        table, limit, bound = self._table, self._table.close_timeout, self._table.close_bound
        process = worker, table.status(worker)[0]  # the pid is no key, since pids are reused
        spent = self._spent[process, task] = self._spent.get((process, task), -elapsed) + elapsed
        if task == RUNNING:
            limit = min(limit, table.call_timeout(worker) or limit)
        # Of the task's limit and the overall bound, the one that is further past counts.
        late, allowed = max((spent - limit, limit), (self._total - bound, bound))
        if late >= 0:
            table.record_overrun(worker, allowed)
        # A worker is interrupted once in each task. Once the bound on all of the closing has
        # passed, it is interrupted only once more. Doing so again for each env would keep every env
        # from closing.
        occasion = process, task if self._total < bound else None, late >= 0
        if late >= (min(_GRACE, bound / 2) if limit else 0):
            host.kill(pid)
            self._killed.setdefault(pid, self._total)
        elif (late >= 0 or spent >= bound / 2) and occasion not in self._hurried:
            self._hurried.add(occasion)
            table.request_hurry(worker)
