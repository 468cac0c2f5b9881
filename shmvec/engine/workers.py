"""An engine's workers, whichever group each is in."""

import contextlib
import copy
import itertools
import math
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from shmvec.engine.options import Options, WithoutMain
from shmvec.errors import TransportError
from shmvec.native.env_table import EnvTable
from shmvec.processes.group import WorkerGroup, WorkerStatus
from shmvec.processes.handle import WorkerProcess
from shmvec.processes.kept import KeptProcesses
from shmvec.processes.table import SharedProcessTable
from shmvec.system.segment import Segment
from shmvec.system.stdlib import can_import_main, main_module_hidden
from shmvec.worker.config import EnvFn, SharedControlBlock, WorkerConfig
from shmvec.worker.pickling import code_dumps, command_dumps, dumps_factory
from shmvec.worker.program import CallerWorker, in_new_process, pickled_registry


def list_envs(envs: Sequence[int]) -> str:
    return ", ".join(f"env {env}" for env in envs[:16]) + ", ..." * (len(envs) > 16)


class Workers:
    """The first ones are processes. If there is one more, it is the caller."""

    def __init__(self, env_fns: Sequence[EnvFn], options: Options) -> None:
        self.shares, processes = options.share_out(len(env_fns))
        owners = {env: worker for worker, share in enumerate(self.shares) for env in share}
        self.worker_of = [owners[env] for env in range(len(env_fns))]
        self.close_timeout = options.close_timeout
        self.close_bound = math.inf
        self.groups: list[WorkerGroup] = []
        self.handles: list[WorkerProcess] = []
        self.slots = Segment.create()
        self._env_fns = env_fns
        self._hides_main = isinstance(options.context, WithoutMain) or (
            options.start_method != "fork" and not can_import_main()
        )
        # The workers that cannot inherit, and need to be sent their factories.
        self._distant = range(0 if options.start_method == "fork" else processes)
        self.dumps = command_dumps(shares_main=not self._distant)
        self.dumps_code = code_dumps(shares_main=not self._distant)

        process_table = SharedProcessTable(len(self.shares))
        block = SharedControlBlock(len(env_fns), process_table)
        config = WorkerConfig(block, self.slots, self.shares, env_fns, self._claim_entropy(), None)
        loop = None
        if processes < len(self.shares):
            self.groups.append(caller := CallerWorker(config, processes))
            loop = caller.program.loop
        if self._distant:
            config = replace(config, env_fns=None, registry=Segment.holding(pickled_registry()))
        if processes:
            program, method = partial(in_new_process, config), options.start_method
            kept = KeptProcesses(process_table, processes, method, program, self.close_timeout)
            self.groups.append(kept)
            self.handles = [WorkerProcess(kept, worker) for worker in kept.workers]
        self.table = EnvTable(block, self.shares, loop, options.max_concurrency, self.dumps)

    def _claim_entropy(self) -> list[int]:
        """From the caller's np.random, but unlike that of any other engine that is open."""
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        drawn = tuple(copy.deepcopy(generator).random_raw(4).tolist())  # its stream stays as it is
        candidates = itertools.chain([drawn], ((*drawn, number) for number in itertools.count()))
        self._entropy = next(each for each in candidates if each not in _entropy_in_use)
        _entropy_in_use[self._entropy] = self
        return list(self._entropy)

    def start(self) -> None:
        with main_module_hidden() if self._hides_main else contextlib.nullcontext():
            for group in self.groups:
                group.start()

    def group_of(self, worker: int) -> WorkerGroup:
        return next(group for group in self.groups if worker in group.workers)

    def status(self, worker: int) -> WorkerStatus:
        return self.group_of(worker).status(worker)

    def pid(self, worker: int) -> int:
        return self.status(worker).pid

    def name(self, worker: int) -> str:
        share = self.shares[worker]
        run = len(share) > 1 and share[-1] - share[0] < len(share)
        envs = f"envs {share[0]} to {share[-1]}" if run else list_envs(share)
        return f"the worker of {envs}" + (f" (pid {pid})" if (pid := self.pid(worker)) else "")

    def name_part(self, part: int) -> str:
        return f"env {part} (pid {self.pid(self.worker_of[part])})"

    def pickled_factory(self, env: int) -> bytes | None:
        """None if the env's worker has the factory already."""
        try:
            return (
                dumps_factory(self._env_fns[env]) if self.worker_of[env] in self._distant else None
            )
        except Exception as error:
            raise TransportError(f"env {env}: its factory cannot be pickled: {error}") from error

    def close(self) -> None:
        """All groups close side by side. Ctrl-C kills them at once."""
        try:
            self.table.close("the envs are closed")
            self._stop(self.close_timeout, self.close_bound)
        except KeyboardInterrupt:
            self._stop(0, 0)
            raise
        finally:
            self.slots.close()
            self.disown()

    def _stop(self, timeout: float, bound: float) -> None:
        for group in self.groups:
            group.stop(timeout, bound)
        for group in self.groups:
            group.join(self)

    def disown(self) -> None:
        self.table.close("these envs belong to the process that this one was forked from")
        self.slots = Segment(-1)  # not closed: this may be the guard, which has its own reference
        _entropy_in_use.pop(self._entropy, None)
        for group in self.groups:
            group.disown()


_entropy_in_use: "weakref.WeakValueDictionary[tuple[int, ...], Workers]" = (
    weakref.WeakValueDictionary()
)
