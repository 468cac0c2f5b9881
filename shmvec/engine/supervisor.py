"""Notices what has gone wrong: exceptions, dead workers and envs that block.

It settles nothing. A failure stays in the env table until recovery has dealt with it, so one that
Ctrl-C gets in the way of is found again, with the same key.
"""

import logging
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shmvec.engine.options import Options
from shmvec.engine.workers import Workers
from shmvec.errors import EnvTimeoutError, WorkerDiedError
from shmvec.native.control_block import Op, Phase
from shmvec.native.env_table import Activity, EnvStatus
from shmvec.processes.group import describe_exit
from shmvec.worker.pickling import ErrorReport

logger = logging.getLogger("shmvec")

_KILL_GRACE = 2.0


@dataclass
class Failure:
    key: Hashable
    error: Exception
    statuses: dict[int, EnvStatus]  # of the envs that are affected; their commands are lost
    culprit: int | None  # the env that was running; None if an idle worker died
    curable: bool = True  # a new env could do better
    unbuilt: bool = False  # the env's constructor failed
    dead_worker: int | None = None  # the envs are gone with it


class _Death(NamedTuple):
    kind: type[Exception]
    message: str
    culprit: int | None


def list_envs(envs: Sequence[int]) -> str:
    return ", ".join(f"env {env}" for env in envs[:16]) + ", ..." * (len(envs) > 16)


class Supervisor:
    def __init__(self, workers: Workers, options: Options) -> None:
        self.build_timeout = options.build_timeout
        self._workers = workers
        self._table = workers.table
        self._options = options
        # By worker, and each for one of its processes, which the first item tells.
        self._seen: dict[int, tuple[int, Activity, float]] = {}  # since when
        self._overdue: dict[int, tuple[int, _Death, float]] = {}  # when it was killed
        self._deaths: dict[int, tuple[int, _Death]] = {}
        self._abandoned: set[int] = set()

    def check_workers(self) -> Iterator[Failure]:
        failed = self._table.begin_check()
        for group in self._workers.groups:
            for worker in group.ended_workers():
                failed = [env for env in failed if self._workers.worker_of[env] != worker]
                if failure := self._death(worker):
                    yield failure
        yield from map(self._exception, failed)
        if self._options.step_timeout or self._options.reset_timeout or self.build_timeout:
            self._check_timeouts()

    def abandon(self, worker: int) -> None:
        """A worker that stays dead only fails again if it is given a command."""
        self._abandoned.add(worker)

    def _exception(self, env: int) -> Failure:
        number, report = self._table.error_of(env)
        original = None
        if not isinstance(report, ErrorReport):  # the env is in this process
            original, report = report[0], ErrorReport.of(env, *report)
        status = self._table.status(env)
        curable = report.raised_by_env and (status.op != Op.CALL or report.unbuilt)
        error = report.exception(original)
        return Failure(("env", env, number), error, {env: status}, env, curable, report.unbuilt)

    def _death(self, worker: int) -> Failure | None:
        share, restarts = self._workers.shares[worker], self._restarts(worker)
        if self._deaths.get(worker, [None])[0] != restarts:
            self._deaths[worker] = restarts, self._post_mortem(worker)
            logger.warning("%s", self._deaths[worker][1].message)
        self._table.lose_worker(worker, share)
        statuses = {env: self._table.status(env) for env in share}
        if worker in self._abandoned and all(status.op is None for status in statuses.values()):
            return None
        kind, message, culprit = self._deaths[worker][1]
        key = "worker", worker, restarts
        return Failure(key, kind(message), statuses, culprit, dead_worker=worker)

    def _post_mortem(self, worker: int) -> _Death:
        if self._overdue.get(worker, [None])[0] == self._restarts(worker):
            return self._overdue[worker][1]
        activity, group = self._table.activity(worker), self._workers.group_of(worker)
        culprit = activity.env if activity and activity.phase != Phase.WAITING else None
        blamed = list_envs(self._workers.shares[worker] if culprit is None else [culprit])
        ending = describe_exit(group.status(worker).exit_code or 0)
        words = f": {words}" if (words := group.last_words(worker)) else ""
        message = f"{blamed}: {self._workers.name(worker)} {ending}{words}"
        return _Death(WorkerDiedError, message, culprit)

    def _restarts(self, worker: int) -> int:
        return self._workers.group_of(worker).status(worker).restarts

    def _check_timeouts(self) -> None:
        now = time.monotonic()
        for worker in range(len(self._workers.handles)):
            if (activity := self._table.activity(worker)) is None:
                continue
            group = self._workers.group_of(worker)
            restarts, _, exit_code = group.status(worker)
            if self._seen.get(worker, ())[:2] != (restarts, activity):
                self._seen[worker] = restarts, activity, now
            what, limit = self._limit(activity)
            if exit_code is not None or limit is None or now - self._seen[worker][2] <= limit:
                continue
            if self._overdue.get(worker, [None])[0] != restarts:
                message = f"env {activity.env}: {what} took more than {limit:g} s"
                message += f", so {self._workers.name(worker)} was killed"
                self._overdue[worker] = (
                    restarts,
                    _Death(EnvTimeoutError, message, activity.env),
                    now,
                )
            group.kill(worker)
            _, death, killed = self._overdue[worker]
            if now - killed > _KILL_GRACE:
                raise EnvTimeoutError(f"{death.message}, but has not ended yet")

    def _limit(self, activity: Activity) -> tuple[str, float | None]:
        step, reset = self._options.step_timeout, self._options.reset_timeout
        if activity.phase == Phase.BUILDING:
            return "building it", self.build_timeout
        if activity.phase == Phase.AUTORESETTING:
            return "reset()", reset or step
        if activity.op == Op.CALL:
            return "the call", None
        return ("step()", step) if activity.op == Op.STEP else ("reset()", reset)
