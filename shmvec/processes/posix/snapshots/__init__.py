"""Snapshots of a worker's process, and copies of them that take a worker's place. Linux only.

    worker --fork--> snapshot --fork--> a worker's next process

A snapshot is a process that only sleeps, and forks when the keeper asks. Each fork goes through a
process that exits at once. So the keeper adopts the result, and then reaps it, kills it and
outlives it like a worker that it has started itself.

`obstacles` finds what a fork cannot copy. `files` sets apart the files that are open at the fork,
`logs` those that all copies append to, and `warden` guards every file that has a name.
`native.identities` keeps the order of sets alike.

Garbage is collected on Python's own schedule, though that differs between copies. A schedule that
they share must put collections off, and envs that drop cycles then take 3 to 15 times the memory.
"""

import contextlib
import errno
import os
import random
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from shmvec.errors import SnapshotError
from shmvec.native.identities import hash_in_order, note_call
from shmvec.native.process_table import ProcessTable
from shmvec.native.syscalls import die_with_parent, fork_orphan
from shmvec.processes.child import BecameSnapshot
from shmvec.processes.closing import Forks, Shutdown
from shmvec.processes.posix import sweep
from shmvec.processes.posix.inheritance import Inheritance
from shmvec.processes.posix.snapshots import files, obstacles
from shmvec.processes.posix.snapshots.logs import SharedLogs
from shmvec.processes.posix.snapshots.turns import Turns
from shmvec.processes.posix.snapshots.warden import Ward, Warden
from shmvec.system.limits import limit_on_processes

_REQUEST = signal.SIGUSR1  # the keeper has put a request for a copy into the table
_ALL_SIGNALS = signal.valid_signals()
_POLL = 0.0002
_SLOWEST_COPY = 30.0  # the seconds after which the keeper gives up on a snapshot


class Snapshotter(Forks):
    """A worker's side of snapshots. It is made before any env, so it knows what is not an env's."""

    worker: int  # the one which this process is
    shutdown: Shutdown  # that worker's

    def __init__(
        self, table: ProcessTable, keeper: int, marker: str, inheritance: Inheritance, ward: Ward
    ) -> None:
        self._inheritance, self._ward = inheritance, ward
        self._table, self._keeper, self._marker = table, keeper, marker
        self._inherited = set(files.open_descriptors().values())
        self._files = files.SavedFiles()
        self._logs: SharedLogs | None = None
        self._signal_mask: Any = ()
        if ward.beside_snapshots:
            self._start_watch()
            self.note_new_start()

    def random_sources(self) -> list[Any]:
        return self._inheritance.random_sources()

    @property
    def follows_calls(self) -> bool:
        return self._logs is not None

    def begin_call(self, is_step: bool) -> None:
        note_call(is_step)

    def end_call(self, has_failed: bool) -> str | None:
        if self._logs is None:
            return None
        of_logs = self._logs.turns.end_call()
        return self._table.take_refusal(self.worker, has_failed) or of_logs

    def note_closing(self) -> None:
        self._ward.report("closing")

    def note_new_start(self) -> None:
        self._ward.report("new start")
        if self._logs:
            self._logs.turns.include_all()

    def take_snapshot(self, number: int) -> None:
        """Forks the snapshot `number`. In that new process, this raises BecameSnapshot."""
        own = self.shutdown.flush_files()
        descriptors = files.open_descriptors()
        added = {n: status for n, status in descriptors.items() if status not in self._inherited}
        if found := obstacles.find(added, own, self._keeper):
            raise SnapshotError(
                f"a fork cannot copy {found}. If the env can set its own state, use set_state"
            )
        try:
            self._files = files.SavedFiles(descriptors, added, own)
            logs = self._start_watch()
            hash_in_order()
            for log in self._files.logs.items():
                logs.add(*log)
            logs.turns.end_call()  # the flush above may have taken the lock
            pid = self._fork(partial(self._announce, number, os.getpid(), time.time()))
        except BaseException:
            self._files.close()
            raise
        if pid == 0:
            raise BecameSnapshot(number)
        self._files.close()
        if pid < 0:
            raise SnapshotError(f"a snapshot's process could not start. {limit_on_processes()}")

    def serve(self, number: int) -> int:
        """Runs in a snapshot. Returns only in a copy, with the worker that the copy is to be."""
        table, signal_mask = self._table, self._signal_mask
        while True:
            signal.sigwait({_REQUEST})
            if (worker := table.take_copy_request(number)) is None:
                continue  # the signal was for the whole job
            if (pid := self._fork()) == 0:
                break
            table.answer_copy_request(number, pid)
        # If the keeper has given up meanwhile, this process must not run beside another.
        while (status := table.status(worker))[1] != os.getpid():
            if status[1] or status[2] is not None or table.stopping:
                os._exit(0 if table.stopping else 1)
            time.sleep(_POLL)
        self._signal_mask = signal_mask
        return worker

    def set_copy_apart(self) -> None:
        """Runs in a copy, once that has a worker's signal handlers."""
        assert self._logs is not None
        self._logs.turns.become_own()
        self._files.make_own()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._signal_mask)

    def _start_watch(self) -> SharedLogs:
        self._ward.start_watch()
        self._logs = self._logs or SharedLogs(Turns(self._ward.lock_of_logs))
        return self._logs

    def _announce(self, number: int, source: int, taken: float) -> None:
        self._ward.report("snapshot", source, taken, *self._files.names)
        self._table.record_snapshot(number, os.getpid())

    def _fork(self, when_adopted: Callable[[], None] = lambda: None) -> int:
        """Forks a child for the keeper. Returns its pid, -1 if that fails, or 0 in the child.

        The child has all signals blocked, since the handlers are those of this process's worker.
        """
        state = random.getstate()  # Python seeds this generator anew in a forked process
        with contextlib.ExitStack() as stack:
            reader, writer = os.pipe()
            stack.callback(os.close, reader)
            self._signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)
            with open(writer, "wb", buffering=0) as answer:
                if fork_orphan():
                    self._report_to(answer, when_adopted)
                    random.setstate(state)
                    return 0
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, self._signal_mask)
            return int(os.read(reader, 32) or -1)

    def _report_to(self, answer: IO[bytes], when_adopted: Callable[[], None]) -> None:
        """Runs in the new process, which ends here unless it is the keeper's."""
        try:
            # When a worker ends, the keeper kills what has that worker's group or mark.
            os.setpgid(0, 0)
            sweep.mark_this_process(self._marker, self._table.workers)
            if not (die_with_parent() and os.getppid() == self._keeper):
                os._exit(1)
            when_adopted()
            answer.write(str(os.getpid()).encode())
        except BaseException:
            os._exit(1)


def copy_of(table: ProcessTable, warden: Warden, number: int, worker: int) -> int:
    """Runs in the keeper. Has a snapshot fork the worker's next process, and returns its pid."""
    if not table.stopping and (pid := table.snapshots().get(number)):
        table.request_copy(number, worker)
        os.kill(pid, _REQUEST)
        for _ in range(int(_SLOWEST_COPY / _POLL)):
            if (answer := table.copy_answer(number)) > 0:
                warden.note_copy(answer, pid)
                return answer
            if answer < 0:
                raise OSError(errno.EAGAIN, "its snapshot cannot fork")
            if table.stopping or os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                break
            warden.serve(0)
            time.sleep(_POLL)
        os.kill(pid, signal.SIGKILL)
    raise ProcessLookupError("the process of its snapshot has ended")
