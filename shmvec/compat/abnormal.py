"""DI-engine's way for an env to say that it has failed: a result whose info says "abnormal"."""

from typing import Any

from shmvec.compat.foreign import single_agent
from shmvec.engine import sendable
from shmvec.errors import FinalError


class Abnormal(FinalError):
    """An env has given an abnormal result, which is the argument. It need not fit the spaces."""

    def __str__(self) -> str:
        return "its info says so"


class Abnormality:
    """Wraps an env in its worker, and turns an abnormal result into the exception Abnormal."""

    def __init__(self, env: Any, index: int) -> None:
        self._env = single_agent(env)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, **keywords: Any) -> Any:
        return _checked(self._env.reset(**keywords), 2)

    def step(self, action: Any) -> Any:
        return _checked(self._env.step(action), 5)


def _checked(result: Any, length: int) -> Any:
    info = result[-1] if isinstance(result, tuple | list) and len(result) == length else None
    if isinstance(info, dict) and info.get("abnormal"):
        # Such an info often holds an exception, and many of those cannot be unpickled.
        info = {key: sendable(value) for key, value in info.items()}
        raise Abnormal((*map(sendable, result[:-1]), info))
    return result
