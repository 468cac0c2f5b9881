"""A worker's process from start to exit."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shmvec.native.syscalls import die_with_parent, poll_parent
from shmvec.processes.group import Program
from shmvec.processes.table import SharedProcessTable
from shmvec.system.limits import limit_behind
from shmvec.system.platform import PORTABLE
from shmvec.system.segment import Descriptor
from shmvec.system.stdlib import forget_exit_handlers, run_exit_handlers

# The keeper's reminder that time is running out. A process without a handler ignores it.
HURRY = signal.SIGURG
HANDLED_BY_KEEPER = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD)


@dataclass
class ProcessConfig:
    """What the guard, the keeper and the workers are started with."""

    table: SharedProcessTable
    count: int
    program: Callable[[int], Program]
    spawn: bool
    marker: str  # see sweep.py
    caller: int
    threads: int
    close_timeout: float


def run_worker(
    config: ProcessConfig, worker: int, keeper: int, inherited: Sequence[Descriptor]
) -> None:
    """`inherited` are the keeper's own descriptors, which a forked worker must close."""
    os.environ[config.marker] = str(worker)
    own_pid = os.getpid()
    try:
        _detach(keeper, inherited, forked=not config.spawn)
        config.table.record_start(worker, own_pid)  # the keeper may be slower to do so
        program = config.program(worker)
    except Exception as error:
        config.table.write_note(worker, cause_of_failure(error))
        os._exit(1)
    shutdown = _Shutdown(program, config.table, worker)
    signal.signal(HURRY, shutdown.hurry)
    try:
        program.run()
    except BaseException as error:
        if os.getpid() != own_pid:
            _leave_forked_copy(error)
        raise
    finally:
        shutdown.close_parts()
        shutdown.run_exit_handlers()


def cause_of_failure(error: BaseException) -> str:
    return "it could not start: " + (
        limit_behind(error) or "".join(traceback.format_exception(error))
    )


def _detach(keeper: int, inherited: Sequence[Descriptor], forked: bool) -> None:
    # In a group of its own, the worker is out of reach of the terminal's Ctrl-C.
    os.setpgid(0, 0)
    for number in (signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
    for number in HANDLED_BY_KEEPER:
        signal.signal(number, signal.SIG_DFL)
    for descriptor in inherited:
        descriptor.close()
    if PORTABLE or not die_with_parent():  # sound here: the keeper forks from its only thread
        poll_parent(keeper)
    if os.getppid() != keeper:
        os._exit(1)
    if forked:
        forget_exit_handlers()


def _leave_forked_copy(error: BaseException) -> None:
    """An env has forked, and the child has left the env's code. It must close nothing."""
    code = error.code if isinstance(error, SystemExit) else 1
    try:
        if not isinstance(error, SystemExit):
            traceback.print_exception(error)
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
    finally:
        os._exit(code if isinstance(code, int) else code is not None)


class _Shutdown:
    """Closes each part once, even when another blocks."""

    def __init__(self, program: Program, table: SharedProcessTable, worker: int) -> None:
        self._program = program
        self._table = table
        self._worker = worker
        self._complaints: list[str] = []
        self._helpers: list[threading.Thread] = []
        self._hurried = False
        self._exiting = False

    def close_parts(self) -> None:
        for part in self._program.open_parts():
            self._close(part)
        for helper in self._helpers:
            helper.join()

    def run_exit_handlers(self) -> None:
        if not self._exiting:
            self._exiting = True
            run_exit_handlers()

    def hurry(self, *_: object) -> None:
        """Runs inside whatever call is blocking: halfway to the kill, and just before it."""
        if not self._table.stopping:
            return
        if self._hurried:
            self.run_exit_handlers()
            return
        self._hurried = True
        for part in set(self._program.open_parts()) - {self._program.running_part()}:
            self._helpers.append(threading.Thread(target=self._close, args=(part,)))
            self._helpers[-1].start()

    def _close(self, part: int) -> None:
        if complaint := self._program.close_part(part):
            self._complaints.append(complaint)
            self._table.write_note(self._worker, "\n".join(self._complaints))
