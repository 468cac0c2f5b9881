"""A worker's envs and its loop, in a process of its own or in the caller's."""

import contextlib
import logging
import os
import pickle
import warnings

import cloudpickle
import gymnasium

from shmvec.native.worker_loop import Output, WorkerLoop
from shmvec.processes.group import Names, WorkerStatus
from shmvec.worker.config import WorkerConfig
from shmvec.worker.generators import seed_worker
from shmvec.worker.hosted_env import HostedEnv
from shmvec.worker.pickling import ErrorReport, dumps_reply

logger = logging.getLogger("shmvec")


class WorkerProgram:
    """A Program whose parts are envs."""

    def __init__(self, config: WorkerConfig, worker: int, in_caller: bool = False) -> None:
        share, output, env_fns = config.shares[worker], Output(), config.env_fns
        owners: dict[int, int] = {}
        self._hosted = {
            env: HostedEnv(env, env_fns[env] if env_fns else None, config.slots, output, owners)
            for env in share
        }
        report = None if in_caller else ErrorReport.of
        self.loop = WorkerLoop(config.block, worker, self._hosted, output, dumps_reply, report)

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
    """Gives the process its own random streams and the caller's env ids."""
    restarts, *_ = config.block.processes.status(worker)
    seed_worker(config.entropy, 1 + worker + restarts * len(config.shares))
    if config.registry is not None:
        # An env's package registers its ids again when it is imported.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for pickled in pickle.loads(config.registry.read()):
            with contextlib.suppress(Exception):  # an id that cannot be loaded may well be unused
                spec = pickle.loads(pickled)
                gymnasium.registry[spec.id] = spec
    return WorkerProgram(config, worker)


def pickled_registry() -> bytes:
    specs = []
    for spec in gymnasium.registry.values():
        with contextlib.suppress(Exception):  # it may well be unused
            specs.append(cloudpickle.dumps(spec))
    return pickle.dumps(specs)


class CallerWorker:
    """The WorkerGroup of the one worker that is the caller. Its loop runs inside each wait."""

    def __init__(self, config: WorkerConfig, worker: int) -> None:
        self.workers = range(worker, worker + 1)
        self.program = WorkerProgram(config, worker, in_caller=True)
        self._pid = os.getpid()

    def start(self) -> None:
        """It runs already."""

    def status(self, worker: int) -> WorkerStatus:
        return WorkerStatus(0, self._pid, None)

    def ended_workers(self) -> list[int]:
        return []

    def last_words(self, worker: int) -> str:
        return ""

    def stack(self, worker: int) -> str:
        return ""

    def is_paused(self, worker: int) -> bool:
        return False

    def uptime(self) -> float:
        return 0.0

    def kill(self, worker: int) -> None:
        """It is never seen at work, so it has no timeouts."""

    def restart(self, worker: int) -> None:
        """It never ends."""

    def stop(self, timeout: float, bound: float) -> None:
        """Closing takes this thread, so it waits for `join`."""

    def join(self, names: Names) -> None:
        if program := vars(self).pop("program", None):
            for env in program.open_parts():
                if complaint := program.close_part(env):
                    logger.warning("%s", complaint)
            program.let_go()

    def disown(self) -> None:
        """The envs stay, since freeing them here could remove the files of the originals."""
