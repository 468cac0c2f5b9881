"""An engine's workers, whichever group each is in."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from shmvec.engine.options import Options
from shmvec.errors import TransportError
from shmvec.native.control_block import ControlBlock
from shmvec.native.env_table import EnvTable
from shmvec.native.process_table import ProcessTable
from shmvec.processes.group import WorkerGroup, WorkerStatus
from shmvec.processes.handle import WorkerProcess
from shmvec.processes.inheritance import disowned_by_children
from shmvec.processes.kept import KeptProcesses
from shmvec.processes.snapshot import SentCopy, Snapshot
from shmvec.processes.starting import inherits
from shmvec.system.segment import Segment, bell_pipes, sparse_file
from shmvec.worker.config import EnvFn, WorkerConfig
from shmvec.worker.generators import Entropy
from shmvec.worker.pickling import code_dumps, command_dumps
from shmvec.worker.program import CallerWorker, in_new_process, pickled_registry

logger = logging.getLogger("shmvec")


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
        self.snapshots: dict[int, Snapshot] = {}  # by the id of the factory
        self._env_fns = env_fns
        self._entropy = Entropy()
        self._warned = False
        # The workers that cannot inherit, and need to be sent their factories.
        self._distant = range(0 if inherits(options.context) else processes)
        self.dumps = command_dumps(shares_main=not self._distant)
        self.dumps_code = code_dumps(shares_main=not self._distant)

        envs, workers = len(env_fns), len(self.shares)
        segment = Segment.of_size(ProcessTable.nbytes(workers))
        process_table = ProcessTable(segment, workers, bell_pipes(1 + workers))
        segment = Segment.of_size(ControlBlock.nbytes(envs, workers))
        block = ControlBlock(segment, sparse_file(), envs, process_table)
        config = WorkerConfig(block, self.slots, self.shares, env_fns, self._entropy.words, None)
        loop = None
        if processes < len(self.shares):
            self.groups.append(caller := CallerWorker(config, processes))
            loop = caller.program.loop
        if self._distant:
            config = replace(config, env_fns=None, registry=Segment.holding(pickled_registry()))
        if processes:
            program, context = partial(in_new_process, config), options.context
            kept = KeptProcesses(process_table, processes, context, program, self.close_timeout)
            self.groups.append(kept)
            self.handles = [WorkerProcess(kept, worker) for worker in kept.workers]
        self.table = EnvTable(block, self.shares, loop, options.max_concurrency, self.dumps)
        disowned_by_children.add(self)

    def start(self) -> None:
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

    def advice_on_sharing(self, env: int) -> str:
        """For the message about a failure that another env in the process may have caused."""
        if (count := len(self.shares[self.worker_of[env]])) == 1:
            return ""
        return (
            f"Its process holds {count} envs. Some simulators allow only one in a process, and "
            "num_workers=None gives each env its own."
        )

    def warn_of_rendering(self, envs: Iterable[int]) -> None:
        """Once, if one of these envs, which render, shares its process."""
        if not self._warned and (shared := [env for env in envs if self.advice_on_sharing(env)]):
            self._warned = True
            logger.warning(
                "env %d renders in a process that it shares. Envs that draw with OpenGL can get "
                "each other's pixels there; num_workers=None gives each env a process of its own",
                shared[0],
            )

    def factory_of(self, env: int) -> SentCopy | None:
        """As it was when it was first asked for. None if the env's worker has it already."""
        if self.worker_of[env] not in self._distant:
            return None
        try:
            if (key := id(self._env_fns[env])) not in self.snapshots:
                self.snapshots[key] = Snapshot(self._env_fns[env])
            return self.snapshots[key].for_one_use()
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
        self.snapshots.clear()
        self._entropy.release()
        for group in self.groups:
            group.disown()
