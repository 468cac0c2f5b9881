"""The manager's wrapper around each env, which runs in the worker."""

from collections.abc import Callable
from typing import Any

import gymnasium


class Abnormal(Exception):
    """Carries a result whose info says `abnormal`. Its observation need not fit the space."""


class ManagedEnv(gymnasium.Wrapper):
    def __init__(self, env_fn: Callable[[], gymnasium.Env]) -> None:
        super().__init__(env_fn())

    def reset(self, **keywords: Any) -> Any:
        return _screened(self.env.reset(**keywords))

    def step(self, action: Any) -> Any:
        return _screened(self.env.step(action))


def _screened(result: Any) -> Any:
    info = result[-1] if isinstance(result, tuple | list) and result else None
    if isinstance(info, dict) and info.get("abnormal"):
        raise Abnormal(tuple(result))
    return result
