"""How a restarted env picks up: it ends the lost episode, and the usual autoreset does the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Revival:
    cause: str
    seed: int | None  # for the first reset, unless that brings its own
    observation: Any  # the last good one
    report_in_reset: bool  # under SAME_STEP, the reset's info is the one that the user sees


class Revived:
    """Takes a rebuilt env's seat until its first reset. The env never sees the failed step."""

    def __init__(self, env: Any, revival: Revival, leave: Callable[[], None]) -> None:
        self._env = env
        self._revival = revival
        self._leave = leave
        self._news = {"restarted": True, "restart_cause": revival.cause}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        news = self._news
        if not self._revival.report_in_reset:
            self._news = {}
        return self._revival.observation, 0.0, False, True, news

    def reset(self, *, seed: int | None = None, **more: Any) -> tuple[Any, dict[str, Any]]:
        seed = self._revival.seed if seed is None else seed
        observation, info = self._env.reset(seed=seed, **more)
        self._leave()
        return observation, {**info, **self._news}
