"""Watches how long each env takes: reports a stall, and kills a worker at its timeout."""

import logging
import time
from dataclasses import dataclass
from typing import NamedTuple

from shmvec.engine.options import Options
from shmvec.engine.workers import Workers
from shmvec.errors import EnvTimeoutError
from shmvec.native.control_block import Op, Phase
from shmvec.native.env_table import Activity

logger = logging.getLogger("shmvec")

STALL_SECONDS = 30.0
_SLOWER = 3  # an env that is known to be slow is reported again at this many times its time
_IDLE_INTERVAL = 0.5  # between looks, if there is no timeout
_LONGEST_GAP = 0.1  # between checks; after a longer one, the job may have been suspended
_UPTIME_LAG = 0.5
_KILL_GRACE = 2.0


class Timeout(NamedTuple):
    env: int
    message: str
    when: float


@dataclass
class _Watch:
    """One activity of one process, and both clocks when it was first seen."""

    restarts: int
    activity: Activity
    watched: float
    uptime: float
    reported: bool = False
    timeout: Timeout | None = None


class Watchdog:
    """Time counts if the caller was watching, or if the keeper was running."""

    def __init__(self, workers: Workers, options: Options) -> None:
        self.build_timeout = options.build_timeout
        self._workers = workers
        self._options = options
        self._watches: dict[int, _Watch] = {}  # by worker
        self._slowest: dict[tuple[int, str], float] = {}  # of what has been reported, by env
        self._watched = 0.0
        self._last_check = self._next_look = time.monotonic()

    def check(self) -> None:
        now = time.monotonic()
        self._watched += min(now - self._last_check, _LONGEST_GAP)
        self._last_check = now
        if now < self._next_look:
            return
        if not (self._options.step_timeout or self._options.reset_timeout or self.build_timeout):
            self._next_look = now + _IDLE_INTERVAL
        for worker in range(len(self._workers.handles)):
            if timeout := self.timeout_of(worker):
                self._insist(worker, timeout)
            elif (activity := self._workers.table.activity(worker)) is not None:
                self._look_at(worker, activity)

    def timeout_of(self, worker: int) -> Timeout | None:
        """If the worker's present process was killed for one."""
        watch = self._watches.get(worker)
        if watch and watch.timeout and watch.restarts == self._workers.status(worker).restarts:
            return watch.timeout
        return None

    def _insist(self, worker: int, timeout: Timeout) -> None:
        if self._workers.status(worker).exit_code is None:
            self._workers.table.doom_worker(worker)
            self._workers.group_of(worker).kill(worker)
            if self._watched - timeout.when > _KILL_GRACE:
                raise EnvTimeoutError(f"{timeout.message}\nThe worker has not ended yet.")

    def _look_at(self, worker: int, activity: Activity) -> None:
        group, watch = self._workers.group_of(worker), self._watches.get(worker)
        restarts, _, exit_code = group.status(worker)
        if exit_code is not None:
            return
        if (
            not watch
            or (watch.restarts, watch.activity) != (restarts, activity)
            or group.is_paused(worker)
        ):
            self._watches[worker] = _Watch(restarts, activity, self._watched, group.uptime())
        else:
            seconds = max(
                self._watched - watch.watched, group.uptime() - watch.uptime - _UPTIME_LAG
            )
            self._judge(worker, watch, seconds)

    def _judge(self, worker: int, watch: _Watch, seconds: float) -> None:
        env, (what, limit) = watch.activity.env, self._limit(watch.activity)
        group, slowest = self._workers.group_of(worker), self._slowest.get((env, what), 0)
        if limit is not None and seconds > limit:
            message = f"env {env}: {what} took more than {limit:g} s, so "
            message += f"{self._workers.name(worker)} was killed."
            watch.timeout = Timeout(env, message, self._watched)
            # The env may finish while its stack is awaited, but its worker is killed all the same.
            self._workers.table.doom_worker(worker)
            watch.timeout = Timeout(env, f"{message} {self._evidence(env)}".strip(), self._watched)
            group.kill(worker)
        elif watch.reported:
            self._slowest[env, what] = max(slowest, seconds)
        elif seconds > max(STALL_SECONDS, _SLOWER * slowest):
            watch.reported, self._slowest[env, what] = True, seconds
            name, evidence = self._workers.name_part(env), self._evidence(env)
            logger.warning("%s: %s has taken %.0f s so far. %s", name, what, seconds, evidence)

    def _evidence(self, env: int) -> str:
        """Where the env is stuck, and what may have put it there."""
        worker = self._workers.worker_of[env]
        stack = self._workers.group_of(worker).stack(worker)
        return f"{stack}\n{self._workers.advice_on_sharing(env)}".strip()

    def _limit(self, activity: Activity) -> tuple[str, float | None]:
        step, reset = self._options.step_timeout, self._options.reset_timeout
        if activity.phase == Phase.BUILDING:
            return "building it", self.build_timeout
        if activity.phase == Phase.AUTORESETTING:
            return "reset()", reset or step
        if activity.op == Op.CALL:
            return "the call", None
        return ("step()", step) if activity.op == Op.STEP else ("reset()", reset)
