"""Turns the engine's replies into the manager's timesteps, and starts each next episode."""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from shmvec.engine import Call, Engine, Op, Reply, Reset, RetryLimit
from shmvec.fronts.abnormal import Abnormal


class EnvState(str, Enum):
    """What one of a manager's envs is doing."""

    INIT = "init"  # not launched
    RUN = "run"
    RESET = "reset"
    DONE = "done"  # its episode is over, and no reset will follow by itself
    ERROR = "error"


class Timestep(NamedTuple):
    """The result of one env's step. `done` is `terminated or truncated`."""

    obs: Any
    reward: Any
    terminated: bool
    truncated: bool
    done: bool
    info: dict[str, Any]


@dataclass
class Record:
    """What the manager knows of an env, and the engine does not."""

    obs: Any = None
    episodes: int = 0  # whose last timestep the user has had
    seed: int | None = None  # for the next reset that succeeds
    seed_sent: bool = False  # the reset under way has it
    params: dict[str, Any] = field(default_factory=dict)


class Episodes:
    """`episode_num` is how many each env runs before it needs a reset from the user."""

    def __init__(
        self, engine: Engine, retries: RetryLimit, records: list[Record], episode_num: float
    ) -> None:
        self.engine = engine
        self.timesteps: dict[int, Timestep] = {}  # that the user has yet to get
        self._results: dict[int, Any] = {}  # of each env's latest call
        self._retries = retries
        self._records = records
        self._episode_num = episode_num
        self._inbox: deque[Reply] = deque()

    def state(self, env: int) -> EnvState:
        op, ended, broken, _ = self.engine.status(env)
        if op == Op.RESET:
            return EnvState.RESET
        if broken:
            return EnvState.ERROR
        return EnvState.DONE if ended and op != Op.STEP else EnvState.RUN

    def pump(self, count: int = 1, seconds: float | None = None) -> None:
        """Waits for `count` replies, or for all that are due, and deals with what has come."""
        try:
            if not self._inbox:
                self.engine.wait(count, seconds)
        except Abnormal as abnormal:
            env, result = abnormal.args
            if len(result) == 5:
                obs, reward, terminated, truncated, info = result
                flags = bool(terminated), bool(truncated), bool(terminated or truncated)
                self.timesteps[env] = Timestep(obs, reward, *flags, info)
        self.engine.take_each(self._inbox)
        self.empty_inbox()

    def empty_inbox(self) -> None:
        """A reply leaves only once it is dealt with, and dealing with it twice changes nothing."""
        while self._inbox:
            self._on_reply(self._inbox[0])
            self._inbox.popleft()

    def await_idle(self, env: int) -> None:
        self.empty_inbox()
        while self.engine.status(env).op is not None:
            self.pump()

    def refuse_stepping(self, env: int) -> None:
        if env in self.timesteps or self.engine.status(env).op == Op.STEP:
            raise ValueError(f"env {env} is busy: its last timestep has not been returned")

    def call(self, envs: list[int], call: Call) -> tuple[Any, ...]:
        """The results, once the envs have finished what they are doing."""
        for env in envs:
            self.await_idle(env)
        self.engine.call(dict.fromkeys(envs, call))
        for env in envs:
            self.await_idle(env)
        return tuple(self._results.pop(env) for env in envs)

    def hand_out(self) -> dict[int, Timestep]:
        timesteps, self.timesteps = dict(sorted(self.timesteps.items())), {}
        for env, timestep in timesteps.items():
            if timestep.done and not timestep.info.get("abnormal"):
                self._records[env].episodes += 1
        return timesteps

    def start_over(self, envs: list[int]) -> None:
        """Resets the envs, whatever they are doing."""
        self.engine.cancel(envs)
        for env in envs:
            self.timesteps.pop(env, None)
            self._retries.steps.clear(env)
            self._retries.resets.clear(env)
        self.engine.reset({env: self._reset_of(env) for env in envs})

    def _reset_of(self, env: int) -> Reset:
        record = self._records[env]
        record.seed_sent = True
        return Reset(record.seed, record.params)

    def _on_reply(self, reply: Reply) -> None:
        env, record = reply.env, self._records[reply.env]
        if reply.op == Op.STEP:
            self._on_step(env, record, reply)
        elif reply.op == Op.RESET:
            record.obs, record.seed = reply.value, None if record.seed_sent else record.seed
            self._retries.resets.clear(env)
        else:
            self._results[env] = reply.value

    def _on_step(self, env: int, record: Record, reply: Reply) -> None:
        terminated, truncated, info = reply.terminated, reply.truncated, reply.info
        record.obs, done = reply.value, terminated or truncated
        self.timesteps[env] = Timestep(reply.value, reply.reward, terminated, truncated, done, info)
        if not (failed := "restart_cause" in info):
            self._retries.steps.clear(env)
        if done and record.episodes + 1 < self._episode_num and self.state(env) is EnvState.DONE:
            self.engine.reset({env: self._reset_of(env)}, self._retries.delay if failed else 0)
