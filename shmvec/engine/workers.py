"""An engine's workers: the processes, and the caller if it holds envs too."""

import logging
import math
import os
import time
from collections.abc import Sequence
from functools import partial

from shmvec.engine.options import Options
from shmvec.errors import TransportError
from shmvec.native.control_block import ControlBlock
from shmvec.native.env_table import EnvTable
from shmvec.native.process_table import ProcessTable
from shmvec.processes.handle import WorkerProcess
from shmvec.processes.kept import KeptProcesses
from shmvec.processes.pickled import PickledValue, SentCopy
from shmvec.processes.starting import disowned_by_children, inherits
from shmvec.system.interrupts import Interrupts
from shmvec.system.segment import Segment, bell_pipes, sparse_file
from shmvec.worker.generators import Entropy
from shmvec.worker.hosted_env import Apply, EnvBuilder, EnvFn, Recipe
from shmvec.worker.pickling import caller_dumps
from shmvec.worker.program import WorkerConfig, WorkerProgram, in_new_process, pickled_registry

logger = logging.getLogger("shmvec")


def list_envs(envs: Sequence[int]) -> str:
    return ", ".join(f"env {env}" for env in envs[:16]) + ", ..." * (len(envs) > 16)


class Workers:
    """Owns an engine's workers, the memory that they share with the caller, and the env table.

    The first workers are processes. If the caller holds envs too, it is the last worker.

    The workers hold the envs of `rows` rows, and any of `env_fns` can build any of those envs.
    """

    def __init__(
        self,
        env_fns: list[EnvFn],
        rows: int,
        builder: EnvBuilder,
        options: Options,
        seeds: dict[int, list[int]],
    ) -> None:
        for env, env_fn in enumerate(env_fns):
            if not callable(env_fn):
                raise TypeError(f"env_fns[{env}] must be a function that makes an env: {env_fn!r}")
        self.shares, count = options.share_out(rows)
        owners = {env: worker for worker, share in enumerate(self.shares) for env in share}
        self.rows, envs = rows, len(owners)
        self.worker_of = [owners[env] for env in range(envs)]
        self.slots = Segment.create()
        self.pickled_factories: dict[int, PickledValue] = {}  # by the id of the factory
        self._env_fns = env_fns
        self._builder = builder
        self.entropy = Entropy()
        self._caller = os.getpid()
        self._began = time.time()
        self._warned = False
        # The workers that do not inherit the caller's objects, and so must be sent their factories.
        self._distant = range(0 if inherits(options.context) else count)
        self.dumps, self.dumps_code = caller_dumps(shares_main=not self._distant)

        workers = len(self.shares)
        segment = Segment.create(ProcessTable.nbytes(workers))
        process_table = ProcessTable(segment, workers, bell_pipes(1 + workers))
        process_table.limit_closing(options.close_timeout, math.inf)
        segment = Segment.create(ControlBlock.nbytes(envs, workers))
        files = sparse_file(b"shmvec-spill"), sparse_file(b"shmvec-rollouts")
        block = ControlBlock(segment, *files, envs, process_table)
        config = WorkerConfig(block, self.slots, self.shares, env_fns, self.entropy.words, None)
        self._local = WorkerProgram(config, count, in_caller=True) if count < workers else None
        if self._distant:
            config = config._replace(env_fns=None, registry=Segment.holding(pickled_registry()))
        program = partial(in_new_process, config)
        self.processes = KeptProcesses(process_table, count, options.context, program, self)
        self.handles = [WorkerProcess(self.processes, worker) for worker in range(count)]
        loop = self._local.loop if self._local else None
        self.table = EnvTable(
            block, self.shares, rows, loop, options.max_concurrency, self.dumps, seeds
        )
        disowned_by_children.add(self)

    def pid(self, worker: int) -> int:
        return self.handles[worker].pid if worker < len(self.handles) else self._caller

    def name(self, worker: int) -> str:
        share = self.shares[worker]
        run = len(share) > 1 and share[-1] - share[0] < len(share)
        envs = f"envs {share[0]} to {share[-1]}" if run else list_envs(share)
        return f"the worker of {envs}" + (f" (pid {pid})" if (pid := self.pid(worker)) else "")

    def name_part(self, part: int) -> str:
        return f"env {part} (pid {self.pid(self.worker_of[part])})"

    def advice_on_sharing(self, env: int) -> str:
        """Returns advice for the message about a failure that a neighbouring env may have caused.

        The advice is empty if the env has its process to itself.
        """
        if (count := len(self.shares[self.worker_of[env]])) == 1:
            return ""
        return (
            f"Its process holds {count} envs. Some simulators allow only one in a process, and "
            "num_workers=None gives each env its own."
        )

    def advice_on_spares(self, env: int, is_building: bool) -> str:
        """Returns advice for the error of an env that `reset_ahead` may have caused to fail."""
        if is_building and self.rows < len(self.worker_of):
            return (
                "With reset_ahead, each row has two envs. They cannot share a port, a lock or a "
                "simulator. Choose those by shmvec.env_index(), which is n + i for the second env "
                "of row i among n, or give reset_ahead a list of factories."
            )
        if env >= self.rows and env in self.table.seeds:
            return (
                f"This is the second env of row {env - self.rows} under reset_ahead, which has "
                f"derived the seed {self.table.seeds[env][0]} for it from the row's."
            )
        return ""

    def warn_of_rendering(self, env: int) -> None:
        """Warns if `env`, which renders, shares its process. An engine warns only once."""
        if not self._warned and self.advice_on_sharing(env):
            self._warned = True
            logger.warning(
                "env %d renders in a process that it shares. Envs that draw with OpenGL can get "
                "each other's pixels there; num_workers=None gives each env a process of its own",
                env,
            )

    def pickle_factory(self, factory: int, name: str) -> None:
        """Pickles the factory as it is now, if the workers cannot inherit it.

        `name` is what an error message calls the factory.
        """
        if self._distant and id(env_fn := self._env_fns[factory]) not in self.pickled_factories:
            try:
                self.pickled_factories[id(env_fn)] = PickledValue(env_fn)
            except Exception as error:
                raise TransportError(f"{name}: its factory cannot be pickled: {error}") from error

    def recipe_for(self, env: int, factory: int, replays: list[Apply] | None = None) -> Recipe:
        """Returns the Recipe that builds `env` with the factory as it was when the engine started.

        `replays` is None for a new env. For an env that replaces a failed one, it lists the calls
        to run again.
        """
        source: SentCopy | int = factory
        if self.worker_of[env] in self._distant:
            source = self.pickled_factories[id(self._env_fns[factory])].for_one_use()
        return Recipe(source, self._builder, replays or [], replays is not None, self._began)

    def renew(self, worker: int, snapshot: int | None = None) -> None:
        """Gives the worker a new process, whether or not its last process is alive.

        None of the worker's envs may have an outcome due. With the number of a `snapshot`, the
        process is a copy of that.
        """
        if worker in self.processes.workers:
            self.table.await_unheard(self.shares[worker])
            self.processes.retire(worker, snapshot)
            self.table.revive(worker, self.shares[worker])

    def close(self, timeout: float | None = None) -> None:
        """Has all workers close their envs at the same time. Ctrl-C kills the workers at once."""
        if self.table.closed:
            return
        with Interrupts():
            try:
                self.table.recovery.watchdog.hand_over()
                self.table.close("the envs are closed")
                self._stop(timeout)
            except KeyboardInterrupt:
                self.table.close("the envs are closed")
                self._stop(0)
                raise
            finally:
                self.slots.close()
                self.disown()

    def _stop(self, timeout: float | None) -> None:
        self.processes.stop(timeout)
        if local := self._local:
            self._local = None
            for complaint in filter(None, map(local.close_part, local.open_parts())):
                logger.warning("%s", complaint)
            local.let_go()
        self.processes.join()

    def disown(self) -> None:
        """Lets go of the workers without ending them, after `close` or in a forked child.

        The envs that the caller itself holds are not freed. In a forked child they are copies, and
        freeing a copy could remove the original's files.
        """
        self.table.close("these envs belong to the process that this one was forked from")
        # The segment is dropped but not closed. This process may be the guard, which has its own
        # reference to the segment and passes it on to the workers.
        self.slots = Segment(-1)
        self.pickled_factories.clear()
        self.entropy.release()
        self.processes.disown()
