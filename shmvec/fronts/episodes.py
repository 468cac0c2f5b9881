"""Turns the engine's outcomes into the manager's timesteps, and starts each next episode."""

import logging
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from shmvec.compat.abnormal import Abnormal
from shmvec.engine import Engine, Op, Outcome, OutcomeKind, Reset

logger = logging.getLogger("shmvec")


class EnvState(str, Enum):
    """What one of a manager's envs is doing: INIT, RUN, RESET, DONE or ERROR.

    INIT is before `launch`. DONE means that its episode is over, and no reset will follow by
    itself.
    """

    INIT = "init"  # not launched
    RUN = "run"
    RESET = "reset"
    DONE = "done"  # its episode is over, and no reset will follow by itself
    ERROR = "error"


class Timestep(NamedTuple):
    """One env's step: `obs`, `reward`, `terminated`, `truncated`, `done` and `info`.

    `done` is `terminated or truncated`.
    """

    obs: Any
    reward: Any
    terminated: bool
    truncated: bool
    done: bool
    info: dict[str, Any]


@dataclass
class Record:
    """What the manager keeps for one env, beyond what the engine knows."""

    obs: Any = None
    episodes: int = 0  # counted when the user gets an episode's last timestep
    params: dict[str, Any] = field(default_factory=dict)


class Episodes:
    """The state of a launched manager. It resets each env for up to `episode_num` episodes."""

    def __init__(self, engine: Engine, envs: int, episode_num: float) -> None:
        self.engine = engine
        # What the user has yet to get, by env.
        self.timesteps: dict[int, Timestep] = {}
        self.errors: dict[int, Exception] = {}
        self.records = [Record() for _ in range(envs)]
        self._episode_num = episode_num
        self._inbox: deque[Outcome] = deque()

    def states(self) -> dict[int, EnvState]:
        """Returns each env's state. Below, each assignment overrides those before it."""
        states = dict.fromkeys(range(len(self.records)), EnvState.RUN)
        states |= dict.fromkeys(self.engine.find("ended"), EnvState.DONE)
        states |= dict.fromkeys(self.engine.find("step"), EnvState.RUN)
        states |= dict.fromkeys(self.engine.find("broken"), EnvState.ERROR)
        return states | dict.fromkeys(self.engine.find("reset"), EnvState.RESET)

    def pump(self, which: int | list[int] = 1, seconds: float | None = None) -> None:
        """Waits as the engine does, and deals with the outcomes that have come."""
        if not self._inbox:
            self.engine.wait(which, seconds)
        self.engine.take_each(self._inbox)
        self.empty_inbox()

    def empty_inbox(self) -> None:
        """Handles the outcomes that have been taken from the engine.

        An outcome is removed only after it is handled, and handling it twice changes nothing. So
        Ctrl-C cannot lose one.
        """
        while self._inbox:
            self._on_outcome(self._inbox[0])
            self._inbox.popleft()

    def raise_error(self, envs: Iterable[int]) -> None:
        """Raises the stored error of the first of `envs` that has one. The other errors stay."""
        for env in envs:
            if env in self.errors:
                raise self.errors.pop(env)

    def refuse_stepping(self, envs: list[int]) -> None:
        self.empty_inbox()
        for env in [*self.engine.find("step", envs), *self.timesteps.keys() & envs]:
            raise ValueError(f"env {env} is busy: step({{}}) returns its last timestep")

    def hand_out(self) -> dict[int, Timestep]:
        timesteps, self.timesteps = dict(sorted(self.timesteps.items())), {}
        for env, timestep in timesteps.items():
            if timestep.done and not timestep.info.get("abnormal"):
                self.records[env].episodes += 1
        return timesteps

    def start_over(self, envs: list[int]) -> None:
        """Resets the envs, whatever they are doing, and waits."""
        self.engine.wait(0)
        self.engine.take_each(self._inbox, self.engine.find("error", envs))
        self.empty_inbox()
        for env in self.errors.keys() & envs:
            message = "env %d is reset, so its last error will not be raised"
            logger.warning(message, env, exc_info=self.errors[env])
        self.engine.cancel(envs)
        for env in envs:
            self.timesteps.pop(env, None)
            self.errors.pop(env, None)
        self.engine.send({env: Reset(None, self.records[env].params) for env in envs})
        while resetting := self.engine.find("reset", envs):
            self.pump(resetting)
            self.raise_error(envs)

    def _on_outcome(self, outcome: Outcome) -> None:
        env, record, kind = outcome.row, self.records[outcome.row], outcome.kind
        if outcome.op == Op.CALL:  # the result of a call that Ctrl-C has interrupted
            return
        if isinstance(outcome.value, Abnormal):  # no exception tells the user of this failure
            logger.warning("env %d has stopped after an abnormal result", env)
            if outcome.op == Op.STEP:
                obs, reward, *ends, info = outcome.value.args[0]
                terminated, truncated = (bool(np.any(each)) for each in ends)
                flags = terminated, truncated, terminated or truncated
                self.timesteps[env] = Timestep(obs, reward, *flags, info)
        elif kind == OutcomeKind.ERROR:
            self.errors[env] = outcome.value
        elif outcome.op == Op.RESET:
            record.obs = outcome.value
        else:
            flags = outcome.terminated, outcome.truncated, outcome.terminated or outcome.truncated
            record.obs = outcome.value
            self.timesteps[env] = Timestep(record.obs, outcome.reward, *flags, outcome.info)
            goes_on = flags[2] and record.episodes + 1 < self._episode_num
            if goes_on and not self.engine.find("pending", [env]):
                self.engine.send({env: Reset(None, record.params)})
