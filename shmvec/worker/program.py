"""A worker's envs and its loop, in a process of its own or in the caller's."""

import contextlib
import pickle
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import cloudpickle
import gymnasium

from shmvec.native.control_block import ControlBlock
from shmvec.native.worker_loop import Output, WorkerLoop
from shmvec.processes.closing import Forks
from shmvec.system.segment import Segment
from shmvec.worker.generators import seed_worker
from shmvec.worker.hosted_env import EnvFn, Host, HostedEnv
from shmvec.worker.index import note_held
from shmvec.worker.pickling import dumps_reply
from shmvec.worker.reports import report


class WorkerConfig(NamedTuple):
    """What every worker is given when it starts."""

    block: ControlBlock
    slots: Segment  # the segment is sized only once the spaces are known
    shares: list[list[int]]  # each worker's envs, in ascending order
    env_fns: Sequence[EnvFn] | None  # None unless inherited; the factories then come in commands
    entropy: tuple[int, ...]  # the seeds of the global random generators are derived from this
    registry: Segment | None  # Gymnasium's registry, for a worker that has not inherited it


class WorkerProgram:
    """Holds one worker's envs, and the loop that runs their commands.

    This class implements `Program` of processes/closing.py, and each env is one of its parts.
    """

    def __init__(self, config: WorkerConfig, worker: int, in_caller: bool = False) -> None:
        share, output = config.shares[worker], Output()
        host = Host(config.block, config.slots, output, {}, config.env_fns or ())
        self._hosted = {env: HostedEnv(env, host) for env in share}
        self._config, self._output = config, output
        reporter = None if in_caller else report
        self.loop = WorkerLoop(config.block, worker, self._hosted, output, dumps_reply, reporter)

    def run_as(self, worker: int, forks: Forks) -> None:
        if self.open_parts():  # then this process is a copy, and its one env becomes the worker's
            (hosted,), (env,) = self._hosted.values(), self._config.shares[worker]
            hosted.become_copy(env)
            note_held([env])
            self._hosted = {env: hosted}
            block, output = self._config.block, self._output
            self.loop = WorkerLoop(block, worker, self._hosted, output, dumps_reply, report)
        for hosted in self._hosted.values():
            hosted.forks, hosted.follower = forks, forks if forks.follows_calls else None

    def run(self) -> None:
        self.loop.serve()

    def open_parts(self) -> list[int]:
        return [env for env, hosted in self._hosted.items() if hosted.env is not None]

    def running_part(self) -> int | None:
        return None if self.loop.current < 0 else self.loop.current

    def close_part(self, part: int) -> str | None:
        return self._hosted[part].close()

    def let_go(self) -> None:
        for hosted in self._hosted.values():
            hosted.let_go()


def in_new_process(config: WorkerConfig, worker: int) -> WorkerProgram:
    """Returns the program for a worker's new process.

    The process first gets random streams of its own, and the env ids that the caller has registered
    with Gymnasium.
    """
    restarts, *_ = config.block.processes.status(worker)
    seed_worker(config.entropy, 1 + worker + restarts * len(config.shares))
    note_held(config.shares[worker])
    if config.registry is not None:
        # An env's package registers its ids again when it is imported.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for pickled in pickle.loads(config.registry.read()):
            with contextlib.suppress(Exception):  # a spec that cannot be loaded may be unused
                spec = pickle.loads(pickled)
                gymnasium.registry[spec.id] = spec
    return WorkerProgram(config, worker)


def pickled_registry() -> bytes:
    specs = []
    for spec in gymnasium.registry.values():
        with contextlib.suppress(Exception):  # a spec that cannot be pickled may be unused
            specs.append(cloudpickle.dumps(spec))
    return pickle.dumps(specs)
