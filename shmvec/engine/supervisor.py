"""Notices what has gone wrong: exceptions and dead workers, those of the watchdog included.

It settles nothing. A failure stays in the env table until recovery has dealt with it, so one that
Ctrl-C gets in the way of is found again, with the same key.
"""

import logging
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from shmvec.engine.options import Options
from shmvec.engine.watchdog import Watchdog
from shmvec.engine.workers import Workers, list_envs
from shmvec.errors import EnvTimeoutError, WorkerDiedError
from shmvec.native.control_block import Op, Phase
from shmvec.native.env_table import EnvStatus
from shmvec.processes.group import describe_exit
from shmvec.worker.pickling import ErrorReport

logger = logging.getLogger("shmvec")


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


class Supervisor:
    def __init__(self, workers: Workers, options: Options) -> None:
        self.watchdog = Watchdog(workers, options)
        self._workers = workers
        self._table = workers.table
        self._deaths: dict[int, tuple[int, _Death]] = {}  # by worker: its restarts, and the death
        self._abandoned: set[int] = set()

    def check_workers(self) -> Iterator[Failure]:
        failed = self._table.begin_check()
        for group in self._workers.groups:
            for worker in group.ended_workers():
                failed = [env for env in failed if self._workers.worker_of[env] != worker]
                if failure := self._death(worker):
                    yield failure
        yield from map(self._exception, failed)
        self.watchdog.check()

    def abandon(self, worker: int) -> None:
        """A worker that stays dead only fails again if it is given a command."""
        self._abandoned.add(worker)

    def _exception(self, env: int) -> Failure:
        number, report = self._table.error_of(env)
        if not isinstance(report, ErrorReport):  # the env is in this process
            report = ErrorReport.in_caller(env, *report)
        status = self._table.status(env)
        curable = report.raised_by_env and (status.op != Op.CALL or report.unbuilt)
        error = report.exception()
        if report.unbuilt and (advice := self._workers.advice_on_sharing(env)):
            vars(error)["__notes__"] = [*getattr(error, "__notes__", []), advice]
        return Failure(("env", env, number), error, {env: status}, env, curable, report.unbuilt)

    def _death(self, worker: int) -> Failure | None:
        share, restarts = self._workers.shares[worker], self._workers.status(worker).restarts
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
        if timeout := self.watchdog.timeout_of(worker):
            return _Death(EnvTimeoutError, timeout.message, timeout.env)
        activity, group = self._table.activity(worker), self._workers.group_of(worker)
        culprit = activity.env if activity and activity.phase != Phase.WAITING else None
        blamed = list_envs(self._workers.shares[worker] if culprit is None else [culprit])
        _, pid, exit_code = group.status(worker)
        ending = describe_exit(exit_code or 0) if pid else "has no process"
        words = f". {words}" if (words := group.last_words(worker)) else ""
        message = f"{blamed}: {self._workers.name(worker)} {ending}{words}"
        if culprit is not None:
            message = f"{message}\n{self._workers.advice_on_sharing(culprit)}".strip()
        return _Death(WorkerDiedError, message, culprit)
