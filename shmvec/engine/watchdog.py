"""Watches how long each env takes: reports a stall, and kills a worker at its timeout."""

import logging
import time
from dataclasses import dataclass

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


@dataclass
class Watch:
    """One activity of one process, and both clocks when it was first seen."""

    restarts: int
    activity: Activity
    watched: float  # from a timeout on, when that came
    uptime: float
    reported: bool = False
    timeout: str = ""  # the message, once it has taken too long


class Watchdog:
    """Time counts if the caller was watching, or if the keeper was running."""

    def __init__(self, workers: Workers, options: Options) -> None:
        self._build_timeouts: dict[int, float] = {}  # by env, unless the options have one
        self._workers = workers
        self._processes = workers.processes
        self._options = options
        self._watches: dict[int, Watch] = {}  # by worker
        self._slowest: dict[tuple[int, str], float] = {}  # of what has been reported, by env
        self._watched = 0.0
        self._last_check = self._next_look = time.monotonic()

    def limit_building(self, env: int, took: float | None) -> None:
        """Limits the time for building the env again, if it is known how long that `took`."""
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

    def timeout_of(self, worker: int) -> Watch | None:
        """If the worker's present process has had one."""
        watch = self._watches.get(worker)
        if watch and watch.timeout and watch.restarts == self._processes.status(worker).restarts:
            return watch
        return None

    def _look_at(self, worker: int, activity: Activity) -> None:
        restarts, _, exit_code = self._processes.status(worker)
        watch, uptime = self._watches.get(worker), self._processes.uptime()
        if not watch or (watch.restarts, watch.activity) != (restarts, activity):
            self._watches[worker] = Watch(restarts, activity, self._watched, uptime)
        elif exit_code is not None or self._processes.is_paused(worker):
            watch.watched, watch.uptime = self._watched, uptime
        else:
            seconds = max(self._watched - watch.watched, uptime - watch.uptime - _UPTIME_LAG)
            self._judge(worker, watch, seconds)

    def _judge(self, worker: int, watch: Watch, seconds: float) -> None:
        env, (what, limit) = watch.activity.env, self._limit(watch.activity)
        slowest, name = self._slowest.get((env, what), 0), self._workers.name
        if limit is not None and seconds > limit:
            message = f"env {env}: {what} took more than {limit:g} s, so {name(worker)} was killed."
            watch.timeout, watch.watched = message, self._watched
            # The env may finish while its stack is awaited, but its worker is killed all the same.
            self._workers.table.doom_worker(worker)
            watch.timeout = f"{message} {self._evidence(env)}".strip()
        elif watch.reported:
            self._slowest[env, what] = max(slowest, seconds)
        elif seconds > max(STALL_SECONDS, _SLOWER * slowest):
            watch.reported, self._slowest[env, what] = True, seconds
            who, evidence = self._workers.name_part(env), self._evidence(env)
            logger.warning("%s: %s has taken %.0f s so far. %s", who, what, seconds, evidence)

    def _evidence(self, env: int) -> str:
        """Where the env is stuck, and what may have put it there."""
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
