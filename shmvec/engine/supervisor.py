"""Finds failures: envs that have raised, and workers that have died.

A worker that the watchdog has killed is found like any other dead worker.

This module settles nothing. A failure stays in the env table until the recovery has dealt with it,
so if Ctrl-C interrupts the recovery, the failure is found again.
"""

import logging
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from shmvec.engine.watchdog import Watchdog
from shmvec.engine.workers import Workers, list_envs
from shmvec.errors import EnvTimeoutError, WorkerDiedError, blame
from shmvec.native.control_block import Op, Phase
from shmvec.worker.reports import for_caller

logger = logging.getLogger("shmvec")


class Failure(NamedTuple):
    """One thing that has gone wrong, and the envs that it affects."""

    error: Exception
    envs: list[int]  # the envs that the failure has hit
    culprit: int | None  # the env that was running; None if an idle worker died
    curable: bool = True  # whether restarting the env could help
    dead_worker: int | None = None
    overdue: int | None = None  # the env whose step has timed out


def failures(workers: Workers, watchdog: Watchdog) -> Iterator[Failure]:
    # The ended workers are listed before `failed_envs` collects the replies. So every reply that a
    # dead worker has written is collected before its death is dealt with.
    ended = workers.processes.ended_workers()
    yield from (_exception(workers, env) for env in workers.table.failed_envs())
    _log_unheard(workers.table.take_unheard())
    for worker in ended:
        if not workers.table.has_abandoned(worker):
            failure = _death(workers, watchdog, worker)
            logger.warning("%s", failure.error)
            yield failure


def _log_unheard(unheard: dict[int, Any]) -> None:
    """Logs the errors of commands that were dropped, as by a reset, so that none vanishes."""
    errors = {
        env: for_caller(each[0], env, each[1]) if type(each) is tuple else each
        for env, each in unheard.items()
        # Ctrl-C in an env of the caller's has been raised already.
        if not (type(each) is tuple and isinstance(each[0], KeyboardInterrupt))
    }
    if errors := {env: each for env, each in errors.items() if isinstance(each, Exception)}:
        first = "".join(traceback.format_exception(next(iter(errors.values())))).strip()
        message = "%s failed in a call whose result had been dropped:\n%s"
        logger.warning(message, list_envs(sorted(errors)), first)


def _exception(workers: Workers, env: int) -> Failure:
    error, raised_by_env, phase = workers.table.report_of(env)
    unbuilt = phase == Phase.BUILDING
    curable = raised_by_env and (unbuilt or workers.table.status(env).op != Op.CALL)
    advice = workers.advice_on_sharing(env) if unbuilt else ""
    error, on_spares = for_caller(error, env, raised_by_env), workers.advice_on_spares(env, unbuilt)
    return Failure(blame(error, env % workers.rows, advice, on_spares), [env], env, curable)


def _death(workers: Workers, watchdog: Watchdog, worker: int) -> Failure:
    share = workers.shares[worker]
    if watch := watchdog.timeout_of(worker):
        env, error = watch.activity.env, EnvTimeoutError(watch.timeout)
        overdue = env if watch.activity.phase == Phase.STEPPING else None
        return Failure(error, share, env, not watch.is_stuck, dead_worker=worker, overdue=overdue)
    activity = workers.table.activity(worker)
    culprit = activity.env if activity and activity.phase != Phase.WAITING else None
    blamed = list_envs(share if culprit is None else [culprit])
    message = f"{blamed}: {workers.name(worker)} {workers.processes.describe_end(worker)}"
    if culprit is not None:
        message = f"{message}\n{workers.advice_on_sharing(culprit)}".strip()
    return Failure(WorkerDiedError(message), share, culprit, dead_worker=worker)
