"""Runs a factory in its worker, and mends what other libraries' wrappers and envs take for granted.

They assume that a factory runs once, and that an env has its process to itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from shmvec.compat.foreign import single_agent
from shmvec.compat.mujoco import keep_own_context
from shmvec.compat.outputs import keep_videos_apart, monitors_sharing


class Builder(NamedTuple):
    """The EnvBuilder of all fronts. By default it takes a Gymnasium env as it is."""

    adapt: Callable[[Any, int], Any] = single_agent

    def make(self, env_fn: Callable[[], Any], since: float) -> Any:
        with monitors_sharing(since):
            made = env_fn()
        keep_videos_apart(made, since)
        keep_own_context(made)
        return made
