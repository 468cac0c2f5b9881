"""Decides what becomes of the envs that a failure has hit, and how a restarted env goes on.

Deciding changes no state. The env table carries out all verdicts on a failure in one compiled step,
so Ctrl-C cannot cause anything to be counted or done twice.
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
from shmvec.errors import FinalError, blame
from shmvec.native.control_block import Op
from shmvec.worker.calls import Attach, Plan

logger = logging.getLogger("shmvec")


class Retries(NamedTuple):
    """How often an env may fail and still go on, and how it is restarted.

    The defaults give the behaviour of the option `max_restarts`.
    """

    limit: int
    renew: bool = True  # a failed env is built anew even if its worker is alive
    delay: float = 0  # the seconds between a failure and the env's next reset
    # Whether `limit` is for failures in a row, and not in total. Failed steps and failed resets are
    # then counted separately.
    in_a_row: bool = False
    # Whether an env that is past the limit is still restarted, so that a reset can bring it back.
    revive: bool = False
    repeat_calls: bool = True  # a call whose worker dies is made again

    @property
    def restarts(self) -> bool:
        return self.limit > 0 or self.revive

    def allow(self, earlier: int) -> bool:
        """Whether to try again after a failure, given the count of `earlier` ones."""
        return earlier < self.limit


class Verdict(NamedTuple):
    """What becomes of one env that a failure has hit. The env table carries the verdict out."""

    env: int
    error: Exception  # the outcome of the env's command, unless the command is repeated
    repeated: bool
    stopped: bool  # the env has no retry left, and cannot step until it is reset
    cause: str | None  # why the env is restarted; None if it is not
    # Whether the failure counts towards this env's limit of retries.
    charged: bool
    rebuilt: bool


class Recovery:
    """Deals with failures on behalf of the env table, which calls `check` and `plan`."""

    def __init__(self, workers: Workers, options: Options, retries: Retries) -> None:
        self.attach: Attach | None = None  # no env is restarted until the engine has set this
        self.cut_short: Callable[[Any], Any] | None = None
        self.retries = retries
        self.watchdog = Watchdog(workers, options)
        self._workers = workers
        self._table = workers.table
        self._first_seeds: dict[int, int] = {}

    def check(self) -> None:
        for failure in failures(self._workers, self.watchdog):
            self._settle(failure)
            # The failure's traceback may hold the old env, which must be freed before the new env
            # is built.
            del failure
        self.watchdog.check()

    def _settle(self, failure: Failure) -> None:
        """Gives a verdict on each env that the failure has hit, and has the table carry them out.

        The failure is charged to its culprit. If there is no culprit, it is charged to every env
        that it has hit.
        """
        retries = self.retries if self.attach else Retries(0)
        statuses = {env: self._table.status(env) for env in failure.envs}
        payers = {
            env
            for env, status in statuses.items()
            if failure.culprit in (env, None)
            and (status.in_episode or status.op in (Op.STEP, Op.RESET) or not retries.in_a_row)
        }
        stopped = {env for env in payers if self._is_spent(env, failure, retries)}
        cause, error = None, failure.error
        if failure.curable and (retries.revive or not stopped):
            cause = f"{type(error).__name__}: {error}"
        died, verdicts = failure.dead_worker is not None, []
        for env in sorted(statuses, key=lambda env: env != failure.culprit):
            # A repeated step only ends the episode, with a stand-in result. An env without a backup
            # has no episode to end, so its step is not repeated.
            op, _, has_backup, _ = statuses[env]
            repeatable = retries.repeat_calls if op == Op.CALL else op != Op.STEP or has_backup
            repeated = cause is not None and repeatable and env not in stopped
            own = blame(copy.copy(error), env % self._workers.rows) if died else error
            fates = repeated, env in stopped and failure.curable, cause, env in payers
            verdicts.append(Verdict(env, own, *fates, rebuilt=died or retries.renew))
        self._table.settle(verdicts, retries.delay, failure.dead_worker, failure.overdue)
        if cause is not None and (resumed := [env for env in statuses if env not in stopped]):
            logger.warning("restarting %s after %s", list_envs(resumed), cause)
        if cause is not None and died:
            self._workers.processes.wake_keeper()

    def _is_spent(self, env: int, failure: Failure, retries: Retries) -> bool:
        """Whether the env has no retry left after this failure.

        Whatever the limit, a step is not retried if it has raised before the env's first reset, or
        if its error is a FinalError.
        """
        status, history = self._table.status(env), self._table.histories[env]
        raised_in_step = status.op == Op.STEP and failure.dead_worker is None
        if raised_in_step and (isinstance(failure.error, FinalError) or not status.has_backup):
            return True
        in_a_row = history.failed_resets if status.op == Op.RESET else history.failed_steps
        return not retries.allow(in_a_row if retries.in_a_row else history.charges)

    def plan(self, env: int) -> Plan:
        """Returns the Plan that goes with the env's command, for which the env table asks."""
        assert self.attach is not None
        table, status, history = self._table, self._table.status(env), self._table.histories[env]
        plan = Plan(self._next_seed(env), step=history.last_step(), lost=history.is_ending_lost)
        if history.needs_recipe:
            replays = list(history.replays.values())
            plan.recipe, plan.attach = self._workers.recipe_for(env, env, replays), self.attach
        if plan.step is None and status.restarting and status.has_backup:
            plan.observation = last = table.last_good(env)  # the failed step is never replayed
            last = self.cut_short(last) if self.cut_short else last
            plan.step = last, np.zeros(self.attach.reward_shape or ()), False, True, {}
            plan.lost = plan.is_stand_in = True
        return plan

    def note_seed(self, env: int, seed: int | None) -> None:
        """Notes the seed of a reset that has been sent, if it is the env's first seed.

        The seeds for the env's restarts are derived from that first seed.
        """
        if seed is not None or env in self._table.seeds:
            self._first_seeds.setdefault(env, self._table.seeds[env][0] if seed is None else seed)

    def seed_spare(self, spare: int, seed: int | None) -> None:
        """Gives a spare the seed for its next reset, derived from the `seed` of its row's reset."""
        self._table.seeds.pop(spare, None)
        if seed is not None:
            self._table.seeds[spare] = [derived_seed(seed, 0)]
            self.note_seed(spare, None)

    def _next_seed(self, env: int) -> int | None:
        """Returns the seed for the env's next reset, in case that reset is given none."""
        history = self._table.histories[env]
        if env in self._table.seeds:
            return self._table.seeds[env][0]
        # A batch that you have not seeded gets a seed too. Its factory often gives it one, as
        # Stable-Baselines3's `make_vec_env` does, and it would play its first episodes again.
        unseeded = self._workers.entropy.words[0] + env if self._table.sizes else None
        first = self._first_seeds.get(env, unseeded)
        if first is None or not history.needs_new_seed:
            return None
        return derived_seed(first, history.seeds_used)
