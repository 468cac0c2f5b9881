"""Watches how long each env takes: reports a stall, and kills a worker at its timeout."""

import logging
import time
from dataclasses import dataclass, field
from typing import Any

from shmvec.engine.options import Options
from shmvec.engine.workers import Workers
from shmvec.errors import EnvTimeoutError
from shmvec.native.control_block import Op, Phase
from shmvec.native.failures import Activity

logger = logging.getLogger("shmvec")

STALL_SECONDS = 30.0
# Once a stall has been reported, the env's next stall of that kind is reported only if it lasts
# this many times as long.
_SLOWER = 3
# After this many seconds of a stall, the worker is watched for as long again, to see whether the
# fork has left it waiting for ever.
STUCK_SECONDS = 20.0
_IDLE_INTERVAL = 0.5  # the seconds between looks at the workers, if no timeout is set
# The most seconds that count between two checks. During a longer gap, the job may have been
# suspended.
_LONGEST_GAP = 0.1
_UPTIME_LAG = 0.5
_KILL_GRACE = 2.0


@dataclass
class WatchedCall:
    """One activity of a worker's process, and the time on both clocks when it was first seen."""

    restarts: int
    activity: Activity
    watched: float  # after a timeout, this is the time at which the timeout came
    uptime: float
    reported: bool = False
    timeout: str = ""  # the error message, once the activity has taken too long
    looks: list[Any] = field(default_factory=list)  # what `is_stuck` has seen of the worker
    is_stuck: bool = False  # the fork is the cause, so a new process would hang too


class Watchdog:
    """Times what each worker is doing, on two clocks that stand while the job is suspended.

    The clock `_watched` runs while the caller keeps calling `check`. The keeper's clock, `uptime`,
    runs also while the caller is busy elsewhere. An activity's duration is the longer of the two
    measurements.
    """

    def __init__(self, workers: Workers, options: Options) -> None:
        self._build_timeouts: dict[int, float] = {}  # by env; `build_timeout` overrides these
        self._workers = workers
        self._processes = workers.processes
        self._options = options
        self._watches: dict[int, WatchedCall] = {}  # by worker
        # The seconds of the longest stall that has been reported, by env and kind of activity.
        self._slowest: dict[tuple[int, str], float] = {}
        self._watched = 0.0
        self._last_check = self._next_look = time.monotonic()

    def limit_building(self, env: int, took: float | None) -> None:
        """Sets the time limit for building the env again, from the seconds that it `took` before.

        No limit is derived if `took` is None, or if neither steps nor resets have a timeout.
        """
        timeout = max(self._options.step_timeout or 0, self._options.reset_timeout or 0)
        self._build_timeouts.pop(env, None)
        if timeout and took is not None:
            self._build_timeouts[env] = timeout + max(2, 3 * took)

    def check(self) -> None:
        now = time.monotonic()
        self._watched += min(now - self._last_check, _LONGEST_GAP)
        self._last_check = now
        if now < self._next_look:
            return
        options = self._options
        if not (options.step_timeout or options.reset_timeout or options.build_timeout):
            self._next_look = now + _IDLE_INTERVAL
        for worker in self._processes.workers:
            if not self.timeout_of(worker) and (activity := self._workers.table.activity(worker)):
                self._look_at(worker, activity)
            if (watch := self.timeout_of(worker)) and self._workers.handles[
                worker
            ].exitcode is None:
                self._workers.table.doom_worker(worker)
                self._workers.handles[worker].kill()
                if self._watched - watch.watched > _KILL_GRACE:
                    raise EnvTimeoutError(f"{watch.timeout}\nThe worker has not ended yet.")

    def hand_over(self) -> None:
        """Before closing: has the keeper hold each call under way to that call's timeout."""
        for worker in self._processes.workers:
            activity = self._workers.table.activity(worker)
            if activity and (limit := self._limit(activity)[1]):
                may_reset = activity.phase == Phase.STEPPING and self._options.reset_timeout
                self._processes.limit_call(worker, max(limit, may_reset or 0))

    def timeout_of(self, worker: int) -> WatchedCall | None:
        """Returns the call in which the worker's present process has timed out, if it has."""
        watch = self._watches.get(worker)
        if watch and watch.timeout and watch.restarts == self._processes.status(worker).restarts:
            return watch
        return None

    def _look_at(self, worker: int, activity: Activity) -> None:
        restarts, _, exit_code = self._processes.status(worker)
        watch, uptime = self._watches.get(worker), self._processes.uptime()
        if not watch or (watch.restarts, watch.activity) != (restarts, activity):
            self._watches[worker] = WatchedCall(restarts, activity, self._watched, uptime)
        elif exit_code is not None or self._processes.is_paused(worker):
            watch.watched, watch.uptime = self._watched, uptime
        else:
            seconds = max(self._watched - watch.watched, uptime - watch.uptime - _UPTIME_LAG)
            self._judge(worker, watch, seconds)

    def _judge(self, worker: int, watch: WatchedCall, seconds: float) -> None:
        env, (what, limit) = watch.activity.env, self._limit(watch.activity)
        slowest = self._slowest.get((env, what), 0)
        if limit is not None and seconds > limit:
            self._time_out(worker, watch, f"{what} took more than {limit:g} s")
        elif seconds > STUCK_SECONDS and self._processes.is_stuck(
            worker, watch.looks, STUCK_SECONDS
        ):
            watch.is_stuck = True
            self._time_out(worker, watch, f"{what} waits for something that will never come")
        elif watch.reported:
            self._slowest[env, what] = max(slowest, seconds)
        elif seconds > max(STALL_SECONDS, _SLOWER * slowest):
            watch.reported, self._slowest[env, what] = True, seconds
            who, evidence = self._workers.name_part(env), self._evidence(env)
            logger.warning("%s: %s has taken %.0f s so far. %s", who, what, seconds, evidence)

    def _time_out(self, worker: int, watch: WatchedCall, cause: str) -> None:
        env = watch.activity.env
        message = f"env {env}: {cause}, so {self._workers.name(worker)} was killed."
        watch.timeout, watch.watched = message, self._watched
        # The env may finish while the caller waits for its stack. The worker is killed all the
        # same, so its replies are ignored from now on.
        self._workers.table.doom_worker(worker)
        watch.timeout = f"{message} {self._evidence(env)}".strip()

    def _evidence(self, env: int) -> str:
        """Returns the stack of the env's worker, and advice on what may have made the env stall."""
        stack = self._processes.stack(self._workers.worker_of[env])
        return f"{stack}\n{self._workers.advice_on_sharing(env)}".strip()

    def _limit(self, activity: Activity) -> tuple[str, float | None]:
        step, reset = self._options.step_timeout, self._options.reset_timeout
        if activity.phase == Phase.BUILDING:
            derived = self._build_timeouts.get(activity.env)
            return "building it", self._options.build_timeout or derived
        if activity.phase == Phase.AUTORESETTING:
            return "reset()", reset or step
        if activity.op == Op.CALL and activity.phase != Phase.RESETTING:
            return "the call", None
        return ("step()", step) if activity.op == Op.STEP else ("reset()", reset)
