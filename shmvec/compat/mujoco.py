"""Keeps Gymnasium's MuJoCo envs from drawing into each other's OpenGL context."""

import sys
from functools import partial
from typing import Any


def keep_own_context(env: Any) -> None:
    """Has the env's MujocoRenderer, if it has one, make its own context current before it draws.

    It draws into whichever context is current. In a process with several envs, that would be
    another env's context, or none once that env is closed.
    """
    module = sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering")
    renderer = module and getattr(getattr(env, "unwrapped", env), "mujoco_renderer", None)
    if module and isinstance(renderer, module.MujocoRenderer):
        vars(renderer)["render"] = partial(_render, renderer)


def _render(renderer: Any, *arguments: Any, **keywords: Any) -> Any:
    if renderer.viewer is not None:
        renderer.viewer.make_context_current()
    return type(renderer).render(renderer, *arguments, **keywords)
