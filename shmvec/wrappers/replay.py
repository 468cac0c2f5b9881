"""Lets a parent class finish a step that the env has already taken."""

from collections.abc import Callable
from typing import Any

import gymnasium

Step = tuple[Any, Any, Any, Any, dict[str, Any]]


def replay(wrapper: gymnasium.Wrapper, step: Callable[[Any], Step], result: Any) -> Step:
    """Runs the parent's `step` with the env replaced by a stand-in, which just returns `result`."""
    env = wrapper.env
    try:
        wrapper.env = _Stepped(env, result)
        return step(None)
    finally:
        wrapper.env = env


class _Stepped(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, result: Any) -> None:
        super().__init__(env)
        self._result = result

    def step(self, action: Any) -> Step:
        return self._result
