"""Has the keeper apply the rules of `claims` to each file call of an env that has a snapshot.

The kernel stops the calls, so it does not matter whether they come from Python, from a C library
or from a program that the env has started. Such code may ignore an error, as `cv2.imwrite` does.
So the keeper also leaves its reason in the process table, and the worker raises it.
"""

import contextlib
import errno
import os
import pickle
import select
import signal
import socket
import sys
import time
from collections.abc import Mapping
from typing import Any

import psutil

from shmvec.errors import SnapshotError
from shmvec.native.file_calls import FileCall, hand_over
from shmvec.native.process_table import ProcessTable
from shmvec.processes.posix.snapshots import calls
from shmvec.processes.posix.snapshots.claims import Claims
from shmvec.processes.posix.snapshots.parties import Party
from shmvec.processes.posix.snapshots.removals import Removals
from shmvec.system.segment import Descriptor, Segment
from shmvec.system.streams import reserve_standard_streams

_LONGEST_REPORT = 1 << 18


class Ward:
    """A worker's side. One that starts `beside_snapshots` may open the logs of their copies."""

    def __init__(self, line: Descriptor, lock_of_logs: Descriptor, beside_snapshots: bool) -> None:
        self._line, self._is_watched = line, False
        self.lock_of_logs, self.beside_snapshots = lock_of_logs, beside_snapshots

    def start_watch(self) -> None:
        if self._is_watched:
            return
        if os.environ.get(calls.OPT_OUT) != "1":
            try:
                hand_over(self._line.number)
            except OSError as error:
                raise SnapshotError(
                    f"this host cannot keep copies from writing over each other's files ({error}). "
                    f"That needs Linux 5.7, and a seccomp listener of shmvec's own. "
                    f"{calls.WAY_OUT}"
                ) from None
        if callable(signal.getsignal(signal.SIGCHLD)):  # or it could fail a call that is waiting
            signal.siginterrupt(signal.SIGCHLD, False)
        self._is_watched = True

    def report(self, event: str, *details: Any) -> None:
        if self._is_watched:
            os.write(self._line.number, pickle.dumps((event, os.getpid(), *details)))


class Warden:
    """The keeper's side. `workers` is the keeper's own mapping from a pid to its worker."""

    def __init__(self, table: ProcessTable, workers: Mapping[int, int]) -> None:
        self._table, self._workers, self._claims = table, workers, Claims()
        reserve_standard_streams()
        self._reports, line = socket.socketpair(type=socket.SOCK_DGRAM)
        self._reports.setblocking(False)
        line.setblocking(True)  # whatever default timeout the caller has set
        self._line = Descriptor(line.detach())
        self._lock_of_logs = Segment.create()
        self._listeners: dict[int, Descriptor] = {}
        self._removals = Removals(self._claims)
        # By the pid of a child of the keeper. None is for a worker whose env has been built anew.
        self._parties: dict[int, Party | None] = {}

    def new_ward(self) -> Ward:
        return Ward(self._line, self._lock_of_logs, bool(self._living()))

    def descriptors(self) -> list[Descriptor | socket.socket]:
        """Returns what a forked worker must close."""
        return [self._reports, *self._listeners.values()]

    def serve(self, seconds: float, *awaited: int) -> list[int]:
        """Answers calls for `seconds`, or until some of `awaited` are readable. Returns those."""
        deadline = time.monotonic() + seconds
        while True:
            poll = select.poll()
            for number in *awaited, self._reports.fileno(), *self._listeners:
                poll.register(number, select.POLLIN)
            events = dict(poll.poll(1000 * max(deadline - time.monotonic(), 0)))
            if self._reports.fileno() in events:
                self._read_reports()
            for number in events.keys() & self._listeners.keys():
                if events[number] & select.POLLIN:
                    with contextlib.suppress(FileNotFoundError, InterruptedError):
                        self._answer(FileCall(number))
                elif events[number] & select.POLLHUP:  # its env and all copies have ended
                    self._listeners.pop(number).close()
            readable = [number for number in awaited if number in events]
            if readable or time.monotonic() >= deadline:
                return readable

    def note_copy(self, pid: int, snapshot_pid: int) -> None:
        self._read_reports()
        if snapshot := self._parties.get(snapshot_pid):
            self._parties[pid] = copy = snapshot.copy(pid)
            self._claims.share_logs(copy)

    def note_end(self, pid: int) -> None:
        self._read_reports()
        self._forget(pid)

    def finish(self) -> None:
        """Does the removals that are still put off. Call it once no process is left."""
        for pid in list(self._parties):
            self._forget(pid)
        self._removals.finish()
        self._reports.close()

    def _living(self) -> list[Party]:
        return [each for each in self._parties.values() if each]

    def _forget(self, pid: int) -> None:
        if party := self._parties.pop(pid, None):
            party.family.discard(party)
            self._removals.note_end(party)

    def _read_reports(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                data, listeners, *_ = socket.recv_fds(self._reports, _LONGEST_REPORT, 1)
                for number in listeners:
                    os.set_inheritable(number, False)
                    self._listeners[number] = Descriptor(number)
                match data and pickle.loads(data):
                    case "snapshot", pid, source, *details:
                        party = self._parties.get(source) or Party.original(source, details[0])
                        self._parties[source] = party
                        self._parties[pid] = party.snapshot(pid, *details)
                    case "closing", pid if closing := self._parties.get(pid):
                        closing.closing_since = closing.closing_since or time.time()
                    case "new start", pid:
                        self._forget(pid)
                        self._parties[pid] = None

    def _answer(self, call: FileCall) -> None:
        error, only_reads = None, calls.only_reads(call)
        if not only_reads:
            self._catch_up()
        # Other errors mean that the thread is gone, or that the kernel will fail the call too.
        with contextlib.suppress(OSError, OverflowError, psutil.Error):
            party = self._party_of(call.thread) if self._claims or not only_reads else None
            try:
                if party:
                    error = calls.judge(call, party, self._claims, self._removals)
                elif not only_reads:
                    error = calls.judge_restarted(call, self._claims, self._living())
            except FileExistsError:
                error = errno.EEXIST
            except SnapshotError as refusal:
                error, pid = errno.EACCES, party.pid if party else os.getpgid(call.thread)
                self._explain(pid, str(refusal), is_final=not calls.is_a_try(call))
        call.answer(error)

    def _catch_up(self) -> None:
        """Notes what the caller has ordered, and the processes have yet to do."""
        for pid in ending_snapshots(self._table):
            self.note_end(pid)
        for party in self._living() if self._table.stopping else ():
            party.closing_since = party.closing_since or time.time()

    def _party_of(self, pid: int) -> Party | None:
        """Finds the child of the keeper for which this thread or program works."""
        self._read_reports()
        while (group := os.getpgid(pid)) not in self._parties:
            if (parent := psutil.Process(pid).ppid()) == os.getpid():
                is_orphan = pid not in self._workers and group not in self._workers
                return self._parties.setdefault(pid, Party(pid)) if is_orphan else None
            pid = parent
        return self._parties[group]

    def _explain(self, pid: int, reason: str, is_final: bool) -> None:
        if (worker := self._workers.get(pid)) is None:
            print(f"shmvec: {reason}", file=sys.stderr)
        else:
            self._table.record_refusal(worker, reason, is_final)


def ending_snapshots(table: ProcessTable) -> list[int]:
    """Returns the pids of the snapshots that are no longer wanted."""
    return list((table.snapshots() if table.stopping else table.freed_snapshots()).values())
