"""Notices what has gone wrong: exceptions, dead workers and envs that block."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shmvec.engine.options import Settings
from shmvec.errors import EnvTimeoutError, WorkerDiedError
from shmvec.native.control_block import Op, Phase
from shmvec.native.env_table import Dispatcher
from shmvec.processes.kept import Crew, describe_exit

logger = logging.getLogger("shmvec")

_KILL_GRACE = 2.0


@dataclass
class Failure:
    """The commands in `lost` will get no reply, and their envs are idle again."""

    error: Exception
    envs: list[int]  # all that are affected
    culprit: int | None  # the env that was running; None if an idle worker died
    lost: dict[int, Op]
    curable: bool = True  # a new env could do better
    unbuilt: bool = False  # the env's constructor failed
    died: bool = False  # the envs are gone with their worker


def list_envs(envs: Sequence[int]) -> str:
    return ", ".join(f"env {env}" for env in envs[:16]) + ", ..." * (len(envs) > 16)


class Supervisor:
    def __init__(self, crew: Crew, dispatcher: Dispatcher, settings: Settings) -> None:
        self.build_timeout = settings.build_timeout
        self._crew = crew
        self._dispatcher = dispatcher
        self._settings = settings
        self._since: dict[int, tuple[object, float]] = {}  # when each activity was first seen
        self._overdue: dict[int, tuple[str, int, float]] = {}  # killed: why, for which env, when
        self._dead: dict[int, tuple[type[Exception], str, int | None]] = {}

    def failures(self) -> Iterator[Failure]:
        failed = self._dispatcher.patrol()
        self._check_keeper()
        for worker in self._crew.board.ended_workers():
            if failure := self._death(worker):
                yield failure
        for env in failed:
            if self._dispatcher.has_failed(env):  # unless it was lost with its worker
                yield self._exception(env)
        if self._settings.step_timeout or self._settings.reset_timeout or self.build_timeout:
            self._check_timeouts()

    def revive(self, worker: int) -> None:
        """Gives a worker a new process, if it has died."""
        if self._dead.pop(worker, None):
            self._since.pop(worker, None)
            self._crew.replace(worker)

    def _exception(self, env: int) -> Failure:
        op = self._dispatcher.pending_op(env)
        assert op is not None
        report = self._dispatcher.take_value(env)
        local = self._crew.local
        exception = report.rebuild(local.errors.pop(env, None) if local else None)
        curable = report.raised_by_env and (op != Op.ERRAND or report.unbuilt)
        return Failure(exception, [env], env, {env: op}, curable, report.unbuilt)

    def _death(self, worker: int) -> Failure | None:
        share = self._crew.shares[worker]
        pending = {env: self._dispatcher.pending_op(env) for env in share}
        lost = {env: op for env, op in pending.items() if op is not None}
        if worker not in self._dead:
            self._dead[worker] = self._post_mortem(worker)
            logger.warning("%s", self._dead[worker][1])
        elif not lost:
            return None
        self._dispatcher.abandon(worker, share)
        kind, message, culprit = self._dead[worker]
        return Failure(kind(message), list(share), culprit, lost, died=True)

    def _post_mortem(self, worker: int) -> tuple[type[Exception], str, int | None]:
        if worker in self._overdue:
            message, env, _ = self._overdue.pop(worker)
            return EnvTimeoutError, message, env
        board, share = self._crew.board, self._crew.shares[worker]
        activity = board.activity(worker)
        culprit = activity[1] if activity and activity[2] != Phase.WAITING else None
        blamed = list_envs(share if culprit is None else [culprit])
        ending = describe_exit(board.exit_code(worker) or 0)
        if isinstance(cause := board.take_note(worker), str):
            return WorkerDiedError, f"{blamed}: the worker could not start: {cause}", culprit
        return WorkerDiedError, f"{blamed}: {self._crew.name(worker)} {ending}", culprit

    def _check_keeper(self) -> None:
        code = self._crew.keeper_exit_code()
        if code is None and not self._crew.board.stopping:
            return
        if cause := self._crew.board.take_note(self._crew.board.workers):
            raise WorkerDiedError(f"the workers could not start: {cause}")
        if code == 1 and not self._crew.forked and not self._crew.board.pid(0):
            raise WorkerDiedError(
                "the workers could not start; their error is printed above. Under spawn and "
                "forkserver they import the main module, so it must create its envs under "
                '`if __name__ == "__main__":`'
            )
        ending = describe_exit(128 - code if code > 128 else code) if code else "was told to stop"
        raise WorkerDiedError(f"all workers are gone: the process that keeps them {ending}")

    def _check_timeouts(self) -> None:
        now = time.monotonic()
        for worker in range(self._crew.processes):
            if worker in self._overdue:
                message, _, killed = self._overdue[worker]
                if now - killed > _KILL_GRACE and self._crew.board.exit_code(worker) is None:
                    raise EnvTimeoutError(f"{message}, but has not ended yet")
            elif worker not in self._dead and (activity := self._crew.board.activity(worker)):
                seen, since = self._since.get(worker, (None, now))
                if seen != activity:
                    self._since[worker] = activity, now
                    continue
                _, env, phase = activity
                what, limit = self._limit(env, phase)
                if limit is not None and now - since > limit:
                    message = f"env {env}: {what} took more than {limit:g} s"
                    message += f", so {self._crew.name(worker)} was killed"
                    self._overdue[worker] = message, env, now
                    self._crew.kill(worker)

    def _limit(self, env: int, phase: Phase) -> tuple[str, float | None]:
        step, reset = self._settings.step_timeout, self._settings.reset_timeout
        if phase == Phase.BUILDING:
            return "building it", self.build_timeout
        if phase == Phase.AUTORESETTING:
            return "reset()", reset or step
        op = self._dispatcher.pending_op(env)
        if op == Op.ERRAND:
            return "the call", None
        return ("step()", step) if op == Op.STEP else ("reset()", reset)
