"""How a worker's process begins on Linux and macOS."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from socket import socket

from shmvec.native.process_table import ProcessTable
from shmvec.native.syscalls import die_with_parent
from shmvec.processes.child import BecameSnapshot, run_program, starting
from shmvec.processes.closing import Program, Shutdown
from shmvec.processes.posix import sweep
from shmvec.processes.posix.inheritance import Inheritance
from shmvec.processes.posix.signals import handle_signals
from shmvec.processes.posix.snapshots import Snapshotter
from shmvec.processes.posix.snapshots.warden import Ward
from shmvec.processes.posix.terminal import offer_debugger
from shmvec.processes.threads import ThreadLimits
from shmvec.system.platform import PORTABLE
from shmvec.system.segment import Descriptor


@dataclass
class ProcessConfig:
    """What the guard, the keeper and the workers are started with."""

    table: ProcessTable
    count: int
    program: Callable[[int], Program]
    spawn: bool
    marker: str  # see sweep.py
    caller: int
    terminal_lock: Descriptor
    threads: ThreadLimits
    inheritance: Inheritance
    folder: str | None  # a temporary folder of the caller's, to remove if the caller is killed


def allow_forking() -> None:
    """Turns off the warning that Python gives when a process with threads forks."""
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)


def run_worker(
    config: ProcessConfig,
    worker: int,
    keeper: int,
    ward: Ward,
    inherited: Sequence[Descriptor | socket],
) -> None:
    """The main function of a worker's process.

    `inherited` lists the keeper's own descriptors, which a forked worker must close.
    """
    table, shutdown = config.table, Shutdown(config.table, worker, config.inheritance)
    with starting(table, worker):
        _become_worker(config, worker, keeper, shutdown)
        allow_forking()  # the observer's thread is harmless, so an env may fork without a warning
        for descriptor in inherited:
            descriptor.close()
        if not config.spawn:
            config.inheritance.in_worker()
        table.record_start(worker, os.getpid())  # the keeper records this too, but may be slower
        shutdown.program = program = config.program(worker)
        snapshotter = Snapshotter(table, keeper, config.marker, config.inheritance, ward)
    while True:
        shutdown.forks, snapshotter.shutdown, snapshotter.worker = snapshotter, shutdown, worker
        program.run_as(worker, snapshotter)
        try:
            return run_program(shutdown)
        except BecameSnapshot as signal:
            (number,) = signal.args
        worker = snapshotter.serve(number)
        shutdown = Shutdown(table, worker, config.inheritance)
        with starting(table, worker):
            shutdown.program = program
            _become_worker(config, worker, keeper, shutdown)
            snapshotter.set_copy_apart()


def _become_worker(config: ProcessConfig, worker: int, keeper: int, shutdown: Shutdown) -> None:
    os.setpgid(0, 0)  # a group of its own is out of reach of the terminal's Ctrl-C
    # The worker must die with the keeper. The kernel's signal comes when the forking thread ends,
    # and that is the keeper's only thread. Without that signal, the observer watches the keeper.
    watched = keeper if PORTABLE or not die_with_parent() else 0
    if os.getppid() != keeper:
        os._exit(1)
    handle_signals(config.table, worker, shutdown.hurry, watched)
    sweep.mark_this_process(config.marker, worker)
    offer_debugger(config.table, worker, config.caller, config.terminal_lock.number)
