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
        _free_in_own_context(renderer.viewer)


def _render(renderer: Any, *arguments: Any, **keywords: Any) -> Any:
    if renderer.viewer is not None:
        renderer.viewer.make_context_current()
    try:
        return type(renderer).render(renderer, *arguments, **keywords)
    finally:
        _free_in_own_context(renderer.viewer)  # the first frame makes the viewer


def _free_in_own_context(viewer: Any) -> None:
    """Has a viewer delete its textures and buffers while its own context is current.

    MuJoCo deletes them by number, when they are collected. Another context has the same numbers.
    """
    if viewer is not None and "free" not in vars(viewer):
        vars(viewer)["free"] = partial(_free, viewer)


def _free(viewer: Any) -> None:
    """Stands in for the method that both the viewer's `close` and its finalizer call."""
    try:
        if (drawing := vars(viewer).pop("con", None)) is not None:
            viewer.make_context_current()
            drawing.free()
    finally:
        type(viewer).free(viewer)
