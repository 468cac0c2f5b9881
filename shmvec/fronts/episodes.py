"""Moves each env through its states as replies and failures come in."""

import copy
import logging
import math
import time
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from shmvec.engine.engine import Engine
from shmvec.engine.recovery import cause_of
from shmvec.engine.supervisor import Failure
from shmvec.fronts.managed import Abnormal
from shmvec.native.control_block import Op

logger = logging.getLogger("shmvec")


class EnvState(str, Enum):
    INIT = "init"  # not launched
    RUN = "run"
    RESET = "reset"
    DONE = "done"  # its episode is over, and no reset will follow by itself
    ERROR = "error"


class Timestep(NamedTuple):
    obs: Any
    reward: Any
    terminated: bool
    truncated: bool
    done: bool
    info: dict[str, Any]


@dataclass(frozen=True)
class Rules:
    episode_num: float
    auto_reset: bool
    max_retry: int
    renew: bool
    retry_waiting_time: float


@dataclass
class Record:
    state: EnvState = EnvState.INIT
    obs: Any = None
    episodes: int = 0
    seed: int | None = None  # for the next reset that succeeds
    params: dict[str, Any] = field(default_factory=dict)
    failed_steps: int = 0  # in a row
    failed_resets: int = 0
    lost: str | None = None  # why its episode is gone; its next step reports that


class Episodes:
    def __init__(self, engine: Engine, rules: Rules, records: list[Record]) -> None:
        self.engine = engine
        self.stepping: set[int] = set()  # envs whose timestep the user has yet to get
        self.timesteps: dict[int, Timestep] = {}  # those of them that are in
        self.answers: dict[int, tuple[Any, Exception | None]] = {}  # to calls
        self._rules = rules
        self._records = records
        self._retries: dict[int, float] = {}  # when to reset
        self._errors: list[Exception] = []
        engine.on_failure = self._on_failure

    def start_steps(self, actions: dict[int, Any]) -> None:
        lost = {env: cause for env in actions if (cause := self._records[env].lost)}
        self.engine.dispatcher.send({e: (Op.STEP, a) for e, a in actions.items() if e not in lost})
        self.stepping.update(actions)
        for env, cause in lost.items():
            self._truncate(env, cause)

    def start_reset(self, env: int, delay: float = 0) -> None:
        record = self._records[env]
        self._retries.pop(env, None)
        if delay:
            self._retries[env] = time.monotonic() + delay
        else:
            self.engine.send_resets({env: {**record.params, "seed": record.seed}})
        record.state, record.lost = EnvState.RESET, None

    def await_idle(self, env: int) -> None:
        while self.engine.dispatcher.pending_op(env) is not None:
            self.pump()

    def pump(self, count: int = 1, seconds: float = math.inf) -> None:
        """Waits a little for `count` replies, and deals with whatever has come."""
        engine = self.engine
        for env, due in list(self._retries.items()):
            if (left := due - time.monotonic()) > 0:
                seconds = min(seconds, left)
            elif engine.dispatcher.pending_op(env) is None:
                self.start_reset(env)
        if not engine.dispatcher.wait(count, seconds):
            engine.supervise()
        for env in engine.dispatcher.ready_envs(engine.num_envs):
            self._on_reply(env)
        if self._errors:
            (first, *others), self._errors = self._errors, []
            for error in others:
                logger.error("another env failed at the same time", exc_info=error)
            raise first

    def _on_reply(self, env: int) -> None:
        record, op = self._records[env], self.engine.dispatcher.pending_op(env)
        if op == Op.ERRAND:
            self.answers[env] = self.engine.take_results([env])[0], None
            return
        try:
            obs, reward, terminated, truncated, info = self.engine.collector.single(env)
        except Exception as error:
            self._give_up(env, error)
            return
        if op == Op.RESET:
            record.state, record.obs, record.seed, record.failed_resets = EnvState.RUN, obs, None, 0
        else:
            record.failed_steps = 0
            done = terminated or truncated
            self._deliver(env, Timestep(obs, reward, terminated, truncated, done, info))

    def _deliver(self, env: int, timestep: Timestep, delay: float = 0) -> None:
        record = self._records[env]
        self.timesteps[env], record.obs = timestep, timestep.obs
        if timestep.done:
            record.episodes += 1
            if self._rules.auto_reset and record.episodes < self._rules.episode_num:
                self.start_reset(env, delay)
            else:
                record.state, record.lost = EnvState.DONE, None

    def _truncate(self, env: int, cause: str) -> None:
        """Ends an episode that a failure cut short. The failed step is never replayed."""
        info = {"restarted": True, "restart_cause": cause}
        timestep = Timestep(copy.deepcopy(self._records[env].obs), 0.0, False, True, True, info)
        self._deliver(env, timestep, self._rules.retry_waiting_time)

    def _on_failure(self, failure: Failure) -> None:
        for env in failure.envs:
            record, op = self._records[env], failure.lost.get(env)
            if op == Op.ERRAND:
                self.answers[env] = None, failure.error
                if not failure.died:
                    continue
            if failure.died or failure.unbuilt or (self._rules.renew and failure.curable):
                self.engine.rebuild(env)
                if record.seed is None:
                    record.seed = self.engine.restarts.next_seed(env)
            if record.state is EnvState.RESET:
                self._reset_failed(env, failure)
            elif record.state is EnvState.RUN:
                self._episode_failed(env, failure)

    def _reset_failed(self, env: int, failure: Failure) -> None:
        record = self._records[env]
        record.failed_resets += failure.culprit in (env, None)
        if failure.curable and record.failed_resets < self._rules.max_retry:
            self.start_reset(env, self._rules.retry_waiting_time)
        else:
            self._give_up(env, failure.error)

    def _episode_failed(self, env: int, failure: Failure) -> None:
        record = self._records[env]
        record.failed_steps += failure.culprit in (env, None)
        if isinstance(failure.error, Abnormal):
            obs, reward, *flags, info = failure.error.args[0]
            terminated, truncated = map(bool, flags)
            done = terminated or truncated
            self.timesteps[env] = Timestep(obs, reward, terminated, truncated, done, info)
            record.state = EnvState.ERROR
        elif not failure.curable or record.failed_steps >= self._rules.max_retry:
            self._give_up(env, failure.error)
        elif failure.lost.get(env) == Op.STEP:
            self._truncate(env, cause_of(failure))
        else:
            record.lost = cause_of(failure)

    def _give_up(self, env: int, error: Exception) -> None:
        self._records[env].state = EnvState.ERROR
        self._retries.pop(env, None)
        if env not in self.timesteps:
            self.stepping.discard(env)
        if not isinstance(error, Abnormal) and error not in self._errors:
            self._errors.append(error)
