"""A worker process from start to exit."""

import contextlib
import os
import pickle
import random
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from shmvec.native.control_block import Board
from shmvec.native.syscalls import die_with_parent, poll_parent
from shmvec.system.limits import limit_behind
from shmvec.system.platform import PORTABLE
from shmvec.system.stdlib import forget_exit_handlers, run_exit_handlers
from shmvec.worker.config import Channels
from shmvec.worker.hosted_env import Attachment, EnvFn, Host
from shmvec.worker.pickling import dumps_reply

# The keeper's reminder that time is running out. A process without a handler ignores it.
HURRY = signal.SIGURG
HANDLED_BY_KEEPER = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD)


@dataclass
class Greeting:
    """What the caller leaves in a worker's mailbox before it starts."""

    seed: int
    specs: list[bytes]  # Gymnasium's registry, for a worker that has not inherited it
    attachment: Attachment | None


def work(
    channels: Channels,
    worker: int,
    env_fns: Sequence[EnvFn] | None,
    marker: str,
    keeper: int,
    inherited: Sequence[Any] | None,
) -> None:
    """`inherited` is what a forked worker must close; it is None for a spawned one."""
    os.environ[marker] = str(worker)
    board = channels.open_board()
    try:
        _detach(keeper, inherited)
        board.record_start(worker, os.getpid())
        host = Host(channels, board, worker, env_fns)
        _apply(board.take_note(worker), host)
    except Exception as error:
        leave_cause(board, worker, error)
        os._exit(1)
    farewell = _Farewell(host, board, worker)
    signal.signal(HURRY, farewell.hurry)
    try:
        while not board.stopping:
            host.stepper.serve(1.0)
    finally:
        farewell.close_envs()
        farewell.run_exit_handlers()


def leave_cause(board: Board, note: int, error: BaseException) -> None:
    """Tells the caller why a process could not start."""
    cause = limit_behind(error) or "".join(traceback.format_exception(error))
    board.write_note(note, cause[-4096:], dumps_reply)


def _detach(keeper: int, inherited: Sequence[Any] | None) -> None:
    # In a group of its own, the worker is out of reach of the terminal's Ctrl-C.
    os.setpgid(0, 0)
    for number in (signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
    for number in HANDLED_BY_KEEPER:
        signal.signal(number, signal.SIG_DFL)
    if PORTABLE or not die_with_parent():  # sound here: the keeper forks from its only thread
        poll_parent(keeper)
    if os.getppid() != keeper:
        os._exit(1)
    if inherited is not None:
        for resource in inherited:
            resource.close()
        forget_exit_handlers()


def _apply(greeting: Greeting, host: Host) -> None:
    np.random.seed(greeting.seed)
    random.seed(greeting.seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(greeting.seed)
    if greeting.specs:
        # An env's package registers its ids again when it is imported.
        warnings.filterwarnings("ignore", ".*Overriding environment")
    for pickled in greeting.specs:
        with contextlib.suppress(Exception):  # an id that cannot be loaded may well be unused
            spec = pickle.loads(pickled)
            gymnasium.registry[spec.id] = spec
    if greeting.attachment is not None:
        host.attach(0, greeting.attachment)


class _Farewell:
    """Closes each env once, even when another env of this worker blocks."""

    def __init__(self, host: Host, board: Board, worker: int) -> None:
        self._host = host
        self._board = board
        self._worker = worker
        self._complaints: list[str] = []
        self._helpers: list[threading.Thread] = []
        self._hurried = False
        self._exiting = False

    def close_envs(self) -> None:
        for index in list(self._host.envs):
            self._close(index)
        for helper in self._helpers:
            helper.join()

    def run_exit_handlers(self) -> None:
        """Before Python 3.13, multiprocessing would skip them."""
        if not self._exiting:
            self._exiting = True
            run_exit_handlers()

    def hurry(self, *_: object) -> None:
        """Runs inside whatever call is blocking: halfway to the kill, and just before it."""
        if not self._board.stopping:
            return
        if self._hurried:
            self.run_exit_handlers()
            return
        self._hurried = True
        for index in set(self._host.envs) - {self._host.stepper.current}:
            self._helpers.append(threading.Thread(target=self._close, args=(index,)))
            self._helpers[-1].start()

    def _close(self, index: int) -> None:
        if complaint := self._host.close_env(index):
            self._complaints.append(complaint)
            self._board.write_note(self._worker, self._complaints, dumps_reply)
