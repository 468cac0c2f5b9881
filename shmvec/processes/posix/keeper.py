"""The two processes between the caller and its workers.

    caller -> guard -> keeper -> workers -> the envs' own programs

The keeper starts, reaps and kills the workers, and shuts them down when the caller asks or dies. It
is also a clean process to fork from, whatever threads the caller has started since.

The guard only waits for the keeper. It exists because a job runner may kill the caller together
with its direct children. The guard is then killed, and the keeper survives to clean up. If the
keeper is killed instead, the guard cleans up.
"""

import contextlib
import os
import shutil
import signal
from typing import NoReturn

import psutil

from shmvec.native.syscalls import adopt_orphans
from shmvec.processes.child import cause_of_failure
from shmvec.processes.keeping import Keeper
from shmvec.processes.posix import snapshots, sweep
from shmvec.processes.posix.child import ProcessConfig, allow_forking, run_worker
from shmvec.processes.posix.pipes import pipe
from shmvec.processes.posix.signals import JOB_SIGNALS
from shmvec.processes.posix.snapshots.warden import Warden, ending_snapshots
from shmvec.system.platform import PORTABLE
from shmvec.system.resources import is_running
from shmvec.system.segment import Descriptor
from shmvec.system.stdlib_posix import start_unmanaged
from shmvec.system.streams import reserve_standard_streams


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
            config.inheritance.in_guard()
        allow_forking()  # importing the user's script here may have started threads
        keeper = os.fork()
        if keeper == 0:
            _PosixKeeper(config, listener, own_pid).run(config.threads)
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


class _PosixKeeper(Keeper):
    def __init__(self, config: ProcessConfig, listener: Descriptor, guard_pid: int) -> None:
        super().__init__(config.table, config.count)
        self._listener = listener
        self._config = config
        self._guard = guard_pid
        self._leftover_groups: list[int] = []
        self._warden = Warden(config.table, self._workers)
        self._caller = None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._caller = psutil.Process(config.caller)
        self._signals, self._signal_writer = pipe()
        os.set_blocking(self._signal_writer.number, False)
        signal.set_wakeup_fd(self._signal_writer.number, warn_on_full_buffer=False)
        self._adopting = not PORTABLE and adopt_orphans()

    def _await_request(self, seconds: float) -> bool:
        # The pipe closes when the caller dies, unless a child that the caller has forked in C keeps
        # it open. So the caller's process is checked too.
        if self._sleep(seconds, self._listener.number) or self._caller is None:
            return False
        with contextlib.suppress(psutil.NoSuchProcess):
            return self._caller.status() != psutil.STATUS_ZOMBIE and os.getppid() == self._guard
        return False

    def _await_end(self, seconds: float) -> None:
        self._sleep(seconds)

    def _sleep(self, seconds: float, *descriptors: int) -> bool:
        """Sleeps until a signal comes, until one of `descriptors` is readable, or for `seconds`.

        Returns whether one of `descriptors` is readable. The signal SIGCHLD comes when a worker
        ends. The caller sends it too, after putting a request in the table.
        """
        readable = self._warden.serve(seconds, self._signals.number, *descriptors)
        if self._signals.number in readable:
            os.read(self._signals.number, 4096)
        return any(each in readable for each in descriptors)

    def _launch(self, worker: int) -> int:
        if (snapshot := self._table.source(worker)) is not None:
            return snapshots.copy_of(self._table, self._warden, snapshot, worker)
        config, name = self._config, f"shmvec-worker-{worker}"
        method = "spawn" if config.spawn else "fork"
        own = self._listener, self._signals, self._signal_writer, *self._warden.descriptors()
        arguments = (
            config,
            worker,
            os.getpid(),
            self._warden.new_ward(),
            () if config.spawn else own,
        )
        return start_unmanaged(method, name, run_worker, *arguments).pid

    def _reap(self) -> None:
        table = self._table
        for pid in ending_snapshots(table):
            os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                self._warden.note_end(pid)
                if pid not in self._workers:  # it was a snapshot, or an adopted orphan
                    for number in (n for n, each in table.snapshots().items() if each == pid):
                        table.record_snapshot(number, 0)
                    continue
                worker = self._workers.pop(pid)
                self._table.record_end(worker, os.waitstatus_to_exitcode(status))
                if not self._table.stopping:
                    sweep.kill_group(pid)
                    living = *self._workers, *table.snapshots().values()
                    sweep.sweep_worker(self._config.marker, worker, living, self._adopting)
                elif sweep.kill_group(pid, 0):
                    self._leftover_groups.append(pid)

    def _sweep(self) -> None:
        marker, groups = self._config.marker, self._leftover_groups
        sweep.sweep_descendants(marker, groups, self._adopting, pause=self._warden.serve)
        self._warden.finish()
        if self._config.folder and not is_running(self._config.caller):
            shutil.rmtree(self._config.folder, ignore_errors=True)
