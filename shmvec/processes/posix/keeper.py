"""The two processes between the caller and its workers.

    caller -> guard -> keeper -> workers -> the envs' own programs

The keeper starts, reaps and kills the workers, and shuts them down when the caller asks or dies.
It is also a clean process to fork from, whatever threads the caller has started since.

The guard only waits for the keeper. Each cleans up if the other is killed, which is what happens to
a direct child when a job runner ends the caller.
"""

import contextlib
import os
import signal
import time
from multiprocessing.connection import wait
from typing import NoReturn

import psutil

from shmvec.native.syscalls import adopt_orphans
from shmvec.processes.posix import sweep
from shmvec.processes.child import ProcessConfig, cause_of_failure, run_worker
from shmvec.processes.closing import Deadlines
from shmvec.processes.posix.signals import JOB_SIGNALS
from shmvec.system.platform import PORTABLE
from shmvec.system.segment import Descriptor, pipe, reserve_standard_streams
from shmvec.system.stdlib import start_unmanaged

TICK = 0.25  # how often the keeper looks at the caller, and moves its clock on
_CLOSING_TICK = 0.02


def guard(config: ProcessConfig, listener: Descriptor) -> NoReturn:
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    for number in (*JOB_SIGNALS, signal.SIGCHLD):
        signal.signal(number, lambda number, _: config.table.record_signal(number))
    adopting = not PORTABLE and adopt_orphans()
    table, own_pid = config.table, os.getpid()
    try:
        reserve_standard_streams()
        if not config.spawn:
            config.inheritance.after_fork()
        keeper = os.fork()
        if keeper == 0:
            _Keeper(config, listener, own_pid).run()
            os._exit(0)
    except BaseException as error:
        table.write_note(table.workers, cause_of_failure(error))
        os._exit(1)
    listener.close()
    if os.waitpid(keeper, 0)[1]:
        statuses = map(table.status, range(config.count))
        pids = [pid for _, pid, exit_code in statuses if pid and exit_code is None]
        sweep.sweep_descendants(config.marker, pids, adopting)
    os._exit(0)


class _Keeper:
    def __init__(self, config: ProcessConfig, listener: Descriptor, guard_pid: int) -> None:
        self._listener = listener
        self._config = config
        self._table = config.table
        self._guard = guard_pid
        self._workers: dict[int, int] = {}  # by pid
        self._leftover_groups: list[int] = []
        self._deadlines = Deadlines(config.table)
        self._last_round = self._last_tick = time.monotonic()
        self._signals, self._signal_writer = pipe()
        os.set_blocking(self._signal_writer.number, False)
        signal.set_wakeup_fd(self._signal_writer.number, warn_on_full_buffer=False)
        self._adopting = not PORTABLE and adopt_orphans()

    def run(self) -> None:
        try:
            self._config.threads.apply()
            self._serve()
        except Exception as error:  # now, since the caller asks why as soon as the shutdown starts
            self._table.write_note(self._table.workers, cause_of_failure(error))
            raise
        finally:
            self._shut_down()

    def _serve(self) -> None:
        """Does what the table asks for, until it is time to shut down."""
        # The pipe alone is not enough: a child that the caller forked in C keeps it open.
        with contextlib.suppress(psutil.NoSuchProcess):
            caller = psutil.Process(self._config.caller)
            while not self._table.stopping and os.getppid() == self._guard:
                for worker in self._table.to_start(self._config.count):
                    self._start(worker)
                has_hung_up = self._sleep(TICK, self._listener.number)
                if has_hung_up or caller.status() == psutil.STATUS_ZOMBIE:
                    break
                self._make_round()

    def _sleep(self, seconds: float, *descriptors: int) -> bool:
        """Until a signal, or until a descriptor is readable, which is what it returns.

        SIGCHLD comes when a worker ends, and from a caller that has put a request in the table.
        """
        readable = wait([self._signals.number, *descriptors], seconds)
        if self._signals.number in readable:
            os.read(self._signals.number, 4096)
        return any(each in readable for each in descriptors)

    def _start(self, worker: int) -> None:
        config, name = self._config, f"shmvec-worker-{worker}"
        method = "spawn" if config.spawn else "fork"
        inherited = [] if config.spawn else [self._listener, self._signals, self._signal_writer]
        try:
            pid = start_unmanaged(
                method, name, run_worker, config, worker, os.getpid(), inherited
            ).pid
        except OSError as error:
            self._table.write_note(worker, cause_of_failure(error))
            self._table.record_start(worker, 0)
            self._table.record_end(worker, 1)
        else:
            self._workers[pid] = worker
            self._table.record_start(worker, pid)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if pid not in self._workers:
                    continue  # an adopted orphan
                worker = self._workers.pop(pid)
                self._table.record_end(worker, os.waitstatus_to_exitcode(status))
                if not self._table.stopping:
                    sweep.kill_group(pid)
                    sweep.sweep_worker(self._config.marker, worker, self._workers, self._adopting)
                elif sweep.kill_group(pid, 0):
                    self._leftover_groups.append(pid)

    def _make_round(self) -> None:
        self._reap()
        now = time.monotonic()
        if now - self._last_tick >= TICK:
            self._last_tick = now
            self._table.tick()
        # A longer gap means that the job was suspended.
        self._deadlines.enforce(self._workers, min(now - self._last_round, 2 * TICK))
        self._last_round = now

    def _shut_down(self) -> None:
        self._table.request_stop()
        self._last_round = time.monotonic()
        self._make_round()
        while self._workers and not self._deadlines.has_given_up(self._workers):
            self._sleep(_CLOSING_TICK)
            self._make_round()
        sweep.sweep_descendants(self._config.marker, self._leftover_groups, self._adopting)
        self._table.record_sweep()
