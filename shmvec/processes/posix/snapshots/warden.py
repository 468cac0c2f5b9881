"""Has the keeper apply the rules of `claims` to each file call of an env that has a snapshot.

The kernel stops the calls, so it does not matter whether they come from Python, from a C library
or from a program that the env has started. Such code may ignore an error, as `cv2.imwrite` does.
So the keeper also leaves its reason in the process table, and the worker raises it.
"""

import contextlib
import errno
import itertools
import os
import pickle
import select
import socket
import sys
import time
from collections.abc import Iterable, Mapping

import psutil

from shmvec.errors import SnapshotError
from shmvec.native.file_calls import FileCall, hand_over
from shmvec.native.process_table import ProcessTable
from shmvec.processes.posix.snapshots.claims import ORIGINALS, Claims, Party
from shmvec.system.segment import Descriptor
from shmvec.system.streams import reserve_standard_streams

_OPT_OUT = "SHMVEC_UNGUARDED_FILES"
_WAY_OUT = f"Use set_state, or set {_OPT_OUT}=1 if the copies cannot spoil each other's files"
_NO_FILES = "/proc/", "/sys/", "/dev/fd/", "/dev/std"


class Ward:
    """A worker's side. `line` is the warden's."""

    def __init__(self, line: Descriptor) -> None:
        self._line, self._is_watched = line, False

    def report_snapshot(self, number: int, open_files: Iterable[str]) -> None:
        """Call it just before the fork. The first call starts the watch."""
        if not self._is_watched and os.environ.get(_OPT_OUT) != "1":
            try:
                hand_over(self._line.number)
            except OSError as error:
                raise SnapshotError(
                    f"this host cannot keep copies from writing over each other's files ({error}). "
                    f"That needs Linux 5.7, and a seccomp listener of shmvec's own. {_WAY_OUT}"
                ) from None
            self._is_watched = True
        for report in *open_files, (number, os.getpid(), time.time()):
            os.write(self._line.number, pickle.dumps(report))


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
        self._taken: dict[int, float] = {}  # the time of each snapshot, by its number
        self._parties: dict[int, Party] = {}  # by the pid of a child of the keeper
        self._writers = itertools.count(ORIGINALS + 1)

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

    def note_copy(self, pid: int, snapshot: int) -> None:
        self._read_reports()
        self._parties[pid] = Party(next(self._writers), self._taken[snapshot])

    def note_end(self, pid: int) -> None:
        self._parties.pop(pid, None)

    def _read_reports(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                data, listeners, *_ = socket.recv_fds(self._reports, 1 << 14, 1)
                for number in listeners:
                    os.set_inheritable(number, False)
                    self._listeners[number] = Descriptor(number)
                match data and pickle.loads(data):
                    case str(name):
                        with contextlib.suppress(OSError):  # its folder is out of reach
                            self._claims.share(name)
                    case snapshot, pid, taken:
                        self._taken[snapshot] = taken
                        self._parties.setdefault(pid, Party(ORIGINALS, taken))

    def _answer(self, call: FileCall) -> None:
        error, access = 0, call.flags & (os.O_ACCMODE | os.O_TRUNC)
        only_reads = call.kind == "open" and access == os.O_RDONLY
        # Other errors mean that the thread is gone, or that the kernel will fail the call too.
        with contextlib.suppress(OSError, OverflowError, psutil.Error):
            if self._claims or not only_reads:
                leader = self._leader_of(call.thread)
                try:
                    self._judge(call, leader, only_reads)
                except FileExistsError:
                    error = errno.EEXIST
                except SnapshotError as refusal:
                    error = errno.EACCES
                    # SQLite and caches first try to open for update, and may only need to read.
                    is_a_try = access == os.O_RDWR or (access and not access & os.O_TRUNC)
                    self._explain(leader, str(refusal), is_final=not is_a_try)
        call.answer(error)

    def _judge(self, call: FileCall, leader: int, only_reads: bool) -> None:
        claims, flags = self._claims, call.flags
        if not (party := self._parties.get(leader)):  # it is a snapshot, or an orphan
            party = self._parties[leader] = Party(next(self._writers))
        try:
            path = call.path()
        except PermissionError:
            if only_reads:
                return
            raise SnapshotError(
                "this host forbids a process to read its children's memory, as ptrace does, so "
                f"shmvec cannot see which file this env writes. {_WAY_OUT}"
            ) from None
        if call.kind == "link":
            claims.create(_entry(call.path(target=True)), party)
        elif call.kind == "rename":
            source, target = _entry(path), _entry(call.path(target=True))
            for name in _files_under(source):
                claims.remove(name, party)
                claims.overwrite(target + name.removeprefix(source), party)
        elif call.kind == "remove":
            if not self._is_closing(leader):  # then it may tidy up after all copies
                claims.remove(_entry(path), party)
        elif not path.startswith(_NO_FILES):
            name = os.path.realpath(path)
            if only_reads:
                claims.read(name, party)
            elif flags & os.O_EXCL:
                claims.create(name, party)
            elif call.kind == "truncate" or flags & os.O_TRUNC:
                if not name.endswith(" (deleted)"):  # which is how /proc shows a nameless file
                    claims.overwrite(name, party)
            elif flags & os.O_APPEND:
                claims.append(name, party)
            else:
                claims.update(name, party)

    def _leader_of(self, pid: int) -> int:
        """Returns the child of the keeper for which this thread or program works."""
        while (group := os.getpgid(pid)) not in self._parties:
            if (parent := psutil.Process(pid).ppid()) == os.getpid():
                return pid
            pid = parent
        return group

    def _is_closing(self, leader: int) -> bool:
        if (worker := self._workers.get(leader)) is None:
            return leader in self._table.snapshots().values()
        return worker in self._table.tasks()

    def _explain(self, leader: int, reason: str, is_final: bool) -> None:
        if (worker := self._workers.get(leader)) is None:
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
