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
from shmvec.processes.posix.snapshots.claims import Claims
from shmvec.processes.posix.snapshots.parties import Party
from shmvec.processes.posix.snapshots.removals import Removals
from shmvec.system.segment import Descriptor
from shmvec.system.streams import reserve_standard_streams

_OPT_OUT = "SHMVEC_UNGUARDED_FILES"
_WAY_OUT = f"Use set_state, or set {_OPT_OUT}=1 if the copies cannot spoil each other's files"
_NO_FILES = "/proc/", "/sys/", "/dev/fd/", "/dev/std"
_NAMELESS = " (deleted)"  # how /proc ends the path of an open file that has no name
_LONGEST_REPORT = 1 << 18
_INTERVAL_BYTES = 16  # with which a timer begins


class Ward:
    """A worker's side. `line` is the warden's."""

    def __init__(self, line: Descriptor) -> None:
        self._line, self._is_watched = line, False

    def start_watch(self) -> None:
        if self._is_watched:
            return
        if os.environ.get(_OPT_OUT) != "1":
            try:
                hand_over(self._line.number)
            except OSError as error:
                raise SnapshotError(
                    f"this host cannot keep copies from writing over each other's files ({error}). "
                    f"That needs Linux 5.7, and a seccomp listener of shmvec's own. {_WAY_OUT}"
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
        self.line = Descriptor(line.detach())
        self._listeners: dict[int, Descriptor] = {}
        self._removals = Removals(self._claims)
        # By the pid of a child of the keeper. None is for a worker whose env has been built anew.
        self._parties: dict[int, Party | None] = {}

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
        error, access = None, call.flags & (os.O_ACCMODE | os.O_TRUNC)
        only_reads = call.kind == "open" and access == os.O_RDONLY
        # Other errors mean that the thread is gone, or that the kernel will fail the call too.
        with contextlib.suppress(OSError, OverflowError, psutil.Error):
            if (self._claims or not only_reads) and (party := self._party_of(call.thread)):
                try:
                    error = self._judge(call, party, only_reads)
                except FileExistsError:
                    error = errno.EEXIST
                except SnapshotError as refusal:
                    error = errno.EACCES
                    # SQLite and caches first try to open for update, and may only need to read.
                    is_a_try = access and not access & os.O_TRUNC and not call.flags & os.O_APPEND
                    self._explain(party, str(refusal), is_final=not is_a_try)
        call.answer(error)

    def _judge(self, call: FileCall, party: Party, only_reads: bool) -> int | None:
        """Raises if the call breaks a rule. Returns 0 for a removal that the keeper takes over."""
        claims, flags = self._claims, call.flags
        try:
            path = call.path(target=call.kind == "link")
        except PermissionError:
            if only_reads:
                return None
            raise SnapshotError(
                "this host forbids a process to read its children's memory, as ptrace does, so "
                f"shmvec cannot see which file this env writes. {_WAY_OUT}"
            ) from None
        for pid in () if only_reads else self._table.freed_snapshots().values():
            self._forget(pid)  # which the keeper has yet to kill
        if call.kind == "timer":
            if call.thread == party.pid and any(call.read(_INTERVAL_BYTES)):
                raise SnapshotError(
                    "an env that has a snapshot may not start a repeating timer, whose signals "
                    f"would interrupt its file calls. {_WAY_OUT}"
                )
        elif call.kind == "mkdir":
            claims.make_folder(_entry(path), party)
        elif call.kind == "link":
            claims.create(_entry(path), party)
        elif call.kind == "rename":
            self._rename(_entry(path), _entry(call.path(target=True)), party)
        elif call.kind == "remove" and party.closing_since:
            return 0 if self._removals.take_over(_entry(path), party) else None
        elif call.kind == "remove":
            claims.remove(_entry(path), party)
        elif not (path.startswith(_NO_FILES) or path.endswith(_NAMELESS)):
            if os.path.isdir(name := os.path.realpath(path)):
                return None
            if only_reads:
                claims.read(name, party)
            elif flags & os.O_EXCL:
                claims.create(name, party)
            elif flags & (os.O_APPEND | os.O_TRUNC) == os.O_APPEND:
                claims.append(name, party)
            else:
                claims.update(name, party, call.kind == "truncate" or bool(flags & os.O_TRUNC))
        return None

    def _rename(self, source: str, target: str, party: Party) -> None:
        if os.path.islink(target):  # a read goes by the real name, and would not notice the change
            self._claims.remove(target, party)
        for name in _files_under(source):
            self._claims.remove(name, party)
            self._claims.update(target + name.removeprefix(source), party)

    def _party_of(self, pid: int) -> Party | None:
        """Finds the child of the keeper for which this thread or program works."""
        self._read_reports()
        while (group := os.getpgid(pid)) not in self._parties:
            if (parent := psutil.Process(pid).ppid()) == os.getpid():
                is_orphan = pid not in self._workers and group not in self._workers
                return self._parties.setdefault(pid, Party(pid)) if is_orphan else None
            pid = parent
        return self._parties[group]

    def _explain(self, party: Party, reason: str, is_final: bool) -> None:
        if (worker := self._workers.get(party.pid)) is None:
            print(f"shmvec: {reason}", file=sys.stderr)
        else:
            self._table.record_refusal(worker, reason, is_final)


def _entry(path: str) -> str:
    """As `os.path.realpath`, for a call that acts on a link and not on what that points to."""
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.join(os.path.realpath(folder), name)


def _files_under(name: str) -> list[str]:
    if os.path.islink(name) or not os.path.isdir(name):
        return [name] * os.path.lexists(name)
    return [os.path.join(folder, each) for folder, _, files in os.walk(name) for each in files]
