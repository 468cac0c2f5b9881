"""The caller's hold on its workers: starting, killing and ending them, through the keeper."""

import contextlib
import copy
import logging
import os
import random
import secrets
import signal
import time
from collections.abc import Sequence
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.vector.utils import clear_mpi_env_vars

from shmvec.engine.options import Settings
from shmvec.processes import keeper, sweep
from shmvec.processes.keeper import ORDER, Order
from shmvec.system.resources import usable_cpus
from shmvec.system.segment import Descriptor, pipe
from shmvec.system.stdlib import start_unmanaged
from shmvec.worker.config import Channels
from shmvec.worker.hosted_env import Attachment, EnvFn, LocalHost
from shmvec.worker.pickling import command_dumps
from shmvec.worker.program import Greeting

logger = logging.getLogger("shmvec")

_KEEPER_GRACE = 1.5  # beyond close_timeout, for killing and sweeping


class Crew:
    """Workers 0 to `processes` - 1 are processes. If there is one more, it is `local`."""

    def __init__(self, env_fns: Sequence[EnvFn], settings: Settings) -> None:
        self.shares, self.processes = settings.share_out(len(env_fns))
        self.forked = settings.start_method == "fork"
        self.dumps = command_dumps(self.forked or not self.processes)
        self.channels = Channels(self.shares)
        self.board = self.channels.open_board()
        self.local: LocalHost | None = None
        if self.processes < len(self.shares):
            self.local = LocalHost(self.channels, self.board, env_fns)
            self.board.record_start(self.processes, os.getpid())
        self.attachment: Attachment | None = None
        self.close_timeout = settings.close_timeout
        self._env_fns = env_fns
        self._method = settings.start_method
        self._marker = f"SHMVEC_WORKER_{secrets.token_hex(8).upper()}"
        self._starts = 0
        self._guard: Any = None
        self._orders = Descriptor(-1)
        self._forking = False
        self._last_words: list[tuple[int, int | None]] = []  # each worker's pid and exit code

    def start(self) -> None:
        if not self.processes:
            return
        # Drawing from a copy leaves the caller's own stream where it was.
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        self._entropy = copy.deepcopy(generator).random_raw(4).tolist()
        self._specs = [] if self.forked else _pickled_registry()
        for worker in range(self.processes):
            self._greet(worker)
        orders, self._orders = pipe()
        charter = keeper.Charter(
            channels=self.channels,
            orders=orders,
            processes=self.processes,
            env_fns=self._env_fns if self.forked else None,
            spawn=self._method == "spawn",
            marker=self._marker,
            caller=os.getpid(),
            close_timeout=self.close_timeout,
            threads=max(1, usable_cpus() // len(self.shares)),
        )
        self._forking = True
        with contextlib.closing(orders), clear_mpi_env_vars():
            self._guard = start_unmanaged(self._method, "shmvec-keeper", keeper.guard, charter)
        self._forking = False

    def _greet(self, worker: int) -> None:
        self._starts += 1
        seed = random.Random(f"{self._entropy} {self._starts}").getrandbits(32)
        self.board.write_note(worker, Greeting(seed, self._specs, self.attachment), self.dumps)

    def replace(self, worker: int) -> None:
        self.board.clear_desk(worker)
        self._greet(worker)
        self._order(Order.START, worker)

    def kill(self, worker: int) -> None:
        self._order(Order.KILL, worker)

    def _order(self, order: Order, argument: float) -> None:
        with contextlib.suppress(BrokenPipeError):  # supervision reports a missing keeper
            os.write(self._orders.number, ORDER.pack(order, argument))

    def keeper_exit_code(self) -> int | None:
        return None if self._guard is None else self._guard.poll()

    def _status(self, worker: int) -> tuple[int, int | None]:
        if self._last_words:
            pid, code = self._last_words[worker]
            return pid, -signal.SIGKILL if code is None else code
        return self.board.pid(worker), self.board.exit_code(worker)

    def pid(self, worker: int) -> int:
        return self._status(worker)[0]

    def exit_code(self, worker: int) -> int | None:
        return self._status(worker)[1]

    def name(self, worker: int) -> str:
        share = self.shares[worker]
        envs = f"env {share[0]}" if len(share) == 1 else f"envs {share[0]} to {share[-1]}"
        return f"the worker of {envs} (pid {self.board.pid(worker)})"

    def disown(self) -> None:
        """In a forked child, which must keep neither the keeper waiting nor the segments alive."""
        self._orders.close()
        if not self._forking:  # or this child is the guard
            self.channels.close()

    def close(self) -> None:
        try:
            deadline = time.monotonic() + self.close_timeout + _KEEPER_GRACE
            running = set(range(self.processes)).difference(self.board.ended_workers())
            if self._guard is not None:
                self._order(Order.CLOSE, self.close_timeout)
            self._close_local()
            if self._guard is not None:
                self._await_keeper(deadline)
                self._report(running)
        finally:
            self._orders.close()
            self.channels.close()
            self._last_words = [self._status(worker) for worker in range(len(self.shares))]
            del self.board

    def _close_local(self) -> None:
        if self.local is not None:
            for index in list(self.local.envs):
                if complaint := self.local.close_env(index):
                    logger.warning("%s", complaint)
            del self.local.stepper  # it refers back to its host, and maps the segments
            self.local = None

    def _await_keeper(self, deadline: float) -> None:
        # Not join(): that watches a pipe, which a stuck descendant would hold open.
        def busy() -> bool:
            if self._guard.poll() is None:
                return self._method == "forkserver" or sweep.is_running(self._guard.pid)
            # A killed guard leaves the keeper to close the envs.
            return self._guard.poll() < 0 and any(map(self._lingers, range(self.processes)))

        pause = 0.0005
        while busy() and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(1.5 * pause, 0.02)
        if self._guard.poll() is None and sweep.is_running(self._guard.pid):
            sweep.kill_group(self._guard.pid)  # the keeper is in it
            self._guard.kill()
        deadline = time.monotonic() + 0.2
        while self._guard.poll() is None and time.monotonic() < deadline:
            time.sleep(0.001)
        if self._guard.poll() != 0:  # it stays None for a caller that ignores SIGCHLD
            sweep.sweep_marked(self._marker)
        self._guard = None

    def _lingers(self, worker: int) -> bool:
        pid = self.board.pid(worker)
        return pid != 0 and self.board.exit_code(worker) is None and sweep.is_running(pid)

    def _report(self, running: set[int]) -> None:
        for worker in filter(self.board.pid, sorted(running)):
            if isinstance(complaints := self.board.take_note(worker), list):
                for complaint in complaints:
                    logger.warning("%s", complaint)
            code = self.board.exit_code(worker)
            if code is None:
                logger.warning("%s was ended along with its keeper", self.name(worker))
            elif code == -signal.SIGKILL:
                logger.warning(
                    "%s did not exit within %g s and was killed by SIGKILL",
                    *(self.name(worker), self.close_timeout),
                )
            else:
                level = logging.WARNING if code else logging.INFO
                logger.log(level, "%s %s", self.name(worker), describe_exit(code))


class WorkerProcess:
    """The useful part of multiprocessing.Process, for a worker that is not the caller's child."""

    def __init__(self, crew: Crew, worker: int) -> None:
        self.name = f"shmvec-worker-{worker}"
        self._crew = crew
        self._worker = worker

    @property
    def pid(self) -> int:
        return self._crew.pid(self._worker)

    @property
    def exitcode(self) -> int | None:
        return self._crew.exit_code(self._worker)

    def is_alive(self) -> bool:
        return self.exitcode is None and sweep.is_running(self.pid)

    def join(self, timeout: float | None = None) -> None:
        start = time.monotonic()
        while self.exitcode is None and self._crew.keeper_exit_code() is None:
            if timeout is not None and time.monotonic() - start >= timeout:
                return
            time.sleep(0.005)

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self.pid and self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def _pickled_registry() -> list[bytes]:
    specs = []
    for spec in gymnasium.registry.values():
        with contextlib.suppress(Exception):  # it may well be unused
            specs.append(cloudpickle.dumps(spec))
    return specs
