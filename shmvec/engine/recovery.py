"""Decides what becomes of the envs that a failure has hit, and how a restarted env goes on.

It changes no state of its own. The env table carries out all verdicts on a failure in one step, so
Ctrl-C cannot have anything counted or done twice.
"""

import copy
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shmvec.engine.options import Options, derived_seed
from shmvec.engine.supervisor import Failure, failures
from shmvec.engine.watchdog import Watchdog
from shmvec.engine.workers import Workers, list_envs
from shmvec.errors import blame
from shmvec.native.control_block import Kind, Op
from shmvec.native.env_table import EnvStatus
from shmvec.native.replies import Outcome
from shmvec.worker.calls import Attach, Plan

logger = logging.getLogger("shmvec")


class Retries(NamedTuple):
    """How often an env may fail and go on. The defaults are those of `max_restarts`."""

    limit: int
    renew: bool = True  # an env is built anew even if its worker lives
    delay: float = 0  # seconds before the reset that follows
    in_a_row: bool = False  # the limit is for steps in a row, and apart from that for resets
    revive: bool = False  # past the limit it is still restarted, so that a reset can bring it back
    repeat_calls: bool = True  # a call whose worker dies is made again

    @property
    def restarts(self) -> bool:
        return self.limit > 0 or self.revive


class Verdict(NamedTuple):
    """For one env."""

    outcome: Outcome  # of its command, unless that is repeated
    repeated: bool
    stopped: bool  # it has no retry left, and cannot step until it is reset
    cause: str | None  # of its restart; None if there is none
    charged: bool
    rebuilt: bool


class Recovery:
    def __init__(self, workers: Workers, options: Options, retries: Retries) -> None:
        self.attach: Attach | None = None  # until then, nothing is restarted
        self.cut_short: Callable[[Any], Any] | None = None
        self.retries = retries
        self.watchdog = Watchdog(workers, options)
        self._workers = workers
        self._table = workers.table
        self._first_seeds: dict[int, int] = {}

    def check(self) -> None:
        for failure in failures(self._workers, self.watchdog):
            self._settle(failure)
            del failure  # its frames may hold an env that must go before the new one comes
        self.watchdog.check()

    def _settle(self, failure: Failure) -> None:
        """The culprit is charged, or if there is none, every env that the failure has hit."""
        retries = self.retries if self.attach else Retries(0)
        statuses = {env: self._table.status(env) for env in failure.envs}
        payers = {
            env
            for env, status in statuses.items()
            if failure.culprit in (env, None)
            and (status.in_episode or status.op in (Op.STEP, Op.RESET) or not retries.in_a_row)
        }
        stopped = {env for env in payers if _is_spent(statuses[env], failure, retries)}
        cause, error, kind = None, failure.value, failure.kind
        if failure.curable and (retries.revive or not stopped):
            cause = f"{type(error).__name__}: {error}" if kind == Kind.ERROR else "a flagged result"
        died, verdicts = failure.dead_worker is not None, []
        for env in sorted(statuses, key=lambda env: env != failure.culprit):
            op, _, has_backup, *_ = statuses[env]  # without a backup, there is no episode to end
            repeatable = retries.repeat_calls if op == Op.CALL else op != Op.STEP or has_backup
            repeated = cause is not None and repeatable and env not in stopped
            value = blame(copy.copy(error), env) if died else error
            outcome = Outcome(env, Op.STEP if op is None else op, kind, value)
            fates = repeated, env in stopped and failure.curable, cause, env in payers
            verdicts.append(Verdict(outcome, *fates, rebuilt=died or retries.renew))
        self._table.settle(verdicts, retries.delay, failure.dead_worker, failure.overdue)
        if cause is not None and (resumed := [env for env in statuses if env not in stopped]):
            logger.warning("restarting %s after %s", list_envs(resumed), cause)
        if kind == Kind.FLAGGED and stopped:  # no exception will tell of it
            logger.warning("%s has stopped after a flagged result", list_envs(failure.envs))
        if cause is not None and died:
            self._workers.processes.wake_keeper()

    def plan(self, env: int) -> Plan:
        """What goes with the env's command, after a restart or when it has a seed waiting."""
        assert self.attach is not None
        table, status = self._table, self._table.status(env)
        plan = Plan(self._next_seed(env, status))
        if status.needs_recipe:
            replays = list(table.replays.get(env, {}).values())
            plan.recipe, plan.attach = self._workers.recipe_for(env, env, replays), self.attach
        if status.restarting and status.has_backup:
            plan.observation = last = table.last_good(env)
            plan.step = table.ending_of(env)
            if plan.step is None:  # the failed step is never replayed
                last = self.cut_short(last) if self.cut_short else last
                reward = np.zeros(self.attach.reward_shape or ())
                plan.step, plan.lost = (last, reward, False, True, {}), True
        return plan

    def note_seed(self, env: int, seed: int | None) -> None:
        """Of a reset that has been sent. New seeds are derived from the env's first."""
        if seed is not None or env in self._table.seeds:
            self._first_seeds.setdefault(env, self._table.seeds[env][0] if seed is None else seed)

    def _next_seed(self, env: int, status: EnvStatus) -> int | None:
        """For a reset that brings none of its own."""
        if env in self._table.seeds:
            return self._table.seeds[env][0]
        if not (status.new_seed and env in self._first_seeds):
            return None
        return derived_seed(self._first_seeds[env], status.new_seed)


def _is_spent(status: EnvStatus, failure: Failure, retries: Retries) -> bool:
    """A step is also final if it has raised before the first reset, or its result is flagged."""
    final = status.op == Op.STEP and failure.dead_worker is None
    final &= failure.kind == Kind.FLAGGED or not status.has_backup
    return final or (status.in_a_row if retries.in_a_row else status.charges) >= retries.limit
