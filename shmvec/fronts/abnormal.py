"""The manager's wrapper around each env, which turns an `abnormal` info into a failure."""

from collections.abc import Callable
from typing import Any

import gymnasium

from shmvec.engine import refuse_agents


class Abnormal(Exception):
    """Carries an env's number and a result whose info says `abnormal`, and which need not fit."""


class ManagedEnv(gymnasium.Wrapper):
    def __init__(self, env_fn: Callable[[], gymnasium.Env], index: int) -> None:
        super().__init__(refuse_agents(env_fn()))
        self.__index = index

    def reset(self, **keywords: Any) -> Any:
        return _screened(self.__index, self.env.reset(**keywords))

    def step(self, action: Any) -> Any:
        return _screened(self.__index, self.env.step(action))


def _screened(index: int, result: Any) -> Any:
    info = result[-1] if isinstance(result, tuple | list) and result else None
    if isinstance(info, dict) and info.get("abnormal"):
        raise Abnormal(index, tuple(result))
    return result
