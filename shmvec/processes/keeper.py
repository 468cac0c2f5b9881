"""The two processes between the caller and its workers.

    caller -> guard -> keeper -> workers -> the envs' own programs

The keeper starts, reaps and kills the workers, and shuts them down when the caller asks or dies.
It is also a clean process to fork from, whatever threads the caller has started since.

The guard only waits for the keeper. Each cleans up if the other is killed, which is what happens to
a direct child when a job runner ends the caller.
"""

import contextlib
import gc
import os
import select
import signal
import struct
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NoReturn

import psutil
import threadpoolctl

from shmvec.native.syscalls import adopt_orphans
from shmvec.processes import sweep
from shmvec.system.platform import PORTABLE
from shmvec.system.segment import Descriptor, pipe, reserve_standard_streams
from shmvec.system.stdlib import start_unmanaged
from shmvec.worker.config import Channels
from shmvec.worker.hosted_env import EnvFn
from shmvec.worker.program import HANDLED_BY_KEEPER, HURRY, leave_cause, work

_WATCH_INTERVAL = 0.25

ORDER = struct.Struct("qd")  # far below PIPE_BUF, so it is written whole or not at all


class Order(IntEnum):
    START = 0  # the worker with this number
    KILL = 1  # the worker with this number
    CLOSE = 2  # within this many seconds


@dataclass
class Charter:
    channels: Channels
    orders: Descriptor
    processes: int
    env_fns: Sequence[EnvFn] | None  # only where fork passes them on
    spawn: bool
    marker: str
    caller: int
    close_timeout: float
    threads: int


def guard(charter: Charter) -> NoReturn:
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    for number in HANDLED_BY_KEEPER:
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to the envs' programs
    gc.freeze()  # collecting the caller's objects would copy their pages and run their finalizers
    reserve_standard_streams()
    adopting = not PORTABLE and adopt_orphans()
    own_pid = os.getpid()
    board = charter.channels.open_board()
    try:
        keeper = os.fork()
        if keeper == 0:
            _Keeper(charter, own_pid).run()
            os._exit(0)
    except BaseException as error:
        leave_cause(board, board.workers, error)
        os._exit(1)
    charter.orders.close()
    code = os.waitstatus_to_exitcode(os.waitpid(keeper, 0)[1])
    if code:
        pids = [board.pid(w) for w in range(charter.processes) if board.exit_code(w) is None]
        sweep.sweep_descendants(charter.marker, [pid for pid in pids if pid], adopting)
    os._exit(code if code >= 0 else 128 - code)


class _Keeper:
    def __init__(self, charter: Charter, guard_pid: int) -> None:
        self._charter = charter
        self._guard = guard_pid
        self._board = charter.channels.open_board()
        self._workers: dict[int, int] = {}  # by pid
        self._leftover_groups: list[int] = []
        self._terminated = False
        self._signals, self._signal_writer = pipe()
        os.set_blocking(self._signal_writer.number, False)
        signal.set_wakeup_fd(self._signal_writer.number, warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, self._terminate)
        self._adopting = not PORTABLE and adopt_orphans()

    def run(self) -> None:
        timeout = self._charter.close_timeout
        try:
            _limit_threads(self._charter.threads)
            for worker in range(self._charter.processes):
                self._start(worker)
            timeout = self._serve()
        finally:
            self._shut_down(timeout)

    def _terminate(self, *_: object) -> None:
        self._terminated = True

    def _serve(self) -> float:
        """Follows orders until it is time to shut down. Returns how long that may take."""
        orders = self._charter.orders.number
        # The pipe alone is not enough: a child that the caller forked in C keeps it open.
        with contextlib.suppress(psutil.NoSuchProcess):
            caller = psutil.Process(self._charter.caller)
            while not self._terminated and os.getppid() == self._guard:
                if orders in self._sleep(_WATCH_INTERVAL, orders):
                    if not (message := os.read(orders, ORDER.size)):
                        break
                    order, argument = ORDER.unpack(message)
                    if order == Order.CLOSE:
                        return argument
                    if order == Order.START:
                        self._start(int(argument))
                    else:
                        self._kill([p for p, w in self._workers.items() if w == argument])
                elif caller.status() == psutil.STATUS_ZOMBIE:
                    break
                self._reap()
        return self._charter.close_timeout

    def _sleep(self, seconds: float, *descriptors: int) -> list[int]:
        """Until a signal, SIGCHLD above all, or until a descriptor is readable."""
        poll = select.poll()
        for descriptor in (self._signals.number, *descriptors):
            poll.register(descriptor, select.POLLIN)
        readable = [descriptor for descriptor, _ in poll.poll(1000 * seconds)]
        if self._signals.number in readable:
            os.read(self._signals.number, 4096)
        return readable

    def _start(self, worker: int) -> None:
        charter = self._charter
        inherited = None if charter.spawn else [charter.orders, self._signals, self._signal_writer]
        arguments = charter.channels, worker, charter.env_fns, charter.marker, os.getpid()
        method = "spawn" if charter.spawn else "fork"
        try:
            process = start_unmanaged(
                method, f"shmvec-worker-{worker}", work, *arguments, inherited
            )
        except OSError as error:
            leave_cause(self._board, worker, error)
            self._board.record_end(worker, 1)
            return
        self._workers[process.pid] = worker
        self._board.record_start(worker, process.pid)

    def _kill(self, pids: list[int]) -> None:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if pid not in self._workers:
                    continue  # an adopted orphan
                worker = self._workers.pop(pid)
                self._board.record_end(worker, os.waitstatus_to_exitcode(status))
                if not self._board.stopping:
                    sweep.kill_group(pid)
                    sweep.sweep_worker(self._charter.marker, worker, self._workers, self._adopting)
                elif sweep.kill_group(pid, 0):
                    self._leftover_groups.append(pid)

    def _shut_down(self, timeout: float) -> None:
        start = time.monotonic()
        self._board.stop_workers()
        for fraction in (0.5, 0.9):
            self._await_workers(start + fraction * timeout)
            for pid in self._workers:
                os.kill(pid, HURRY)
        self._await_workers(start + timeout)
        self._kill(list(self._workers))
        self._await_workers(time.monotonic() + 0.5)
        sweep.sweep_descendants(self._charter.marker, self._leftover_groups, self._adopting)

    def _await_workers(self, deadline: float) -> None:
        self._reap()
        while self._workers and (left := deadline - time.monotonic()) > 0:
            self._sleep(min(left, _WATCH_INTERVAL))
            self._reap()


def _limit_threads(threads: int) -> None:
    """Workers inherit these limits. Whatever the user has set stays."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    limits = {"openmp": threads}
    if not {"OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        limits["blas"] = threads
    # The variables are for libraries that are loaded later. OpenBLAS and MKL follow the first.
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.environ.setdefault("VECLIB_MAXIMUM_THREADS", str(threads))
    threadpoolctl.threadpool_limits(limits)
    if (torch := sys.modules.get("torch")) and "MKL_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads)
