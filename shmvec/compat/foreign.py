"""Recognises envs that are not Gymnasium's, and raises errors that say how to use each kind."""

import contextlib
import inspect
from typing import Any

from gymnasium import Space
from gymnasium.vector import VectorEnv

from shmvec.engine import check_is_env


class ForeignEnvError(TypeError):
    """The factory has returned a single-agent env whose interface is not Gymnasium's."""


def single_agent(env: Any, index: int = 0) -> Any:
    """Returns `env` if it is a Gymnasium env, and raises TypeError for any other kind.

    This is the default `adapt` of a Builder, which runs in the worker and also gets the env's
    `index`.
    """
    check_spaces(env)
    if not takes_keyword(env.reset, "seed", or_any=True):
        raise _needs_adapt(env, "its reset() takes no seed")
    return env


def check_spaces(env: Any, are_optional: bool = False) -> None:
    """Raises TypeError unless `env` has Gymnasium's spaces or, if they `are_optional`, none."""
    name = type(env).__name__
    has_agents = inspect.ismethod(getattr(env, "observation_space", None))
    if has_agents and hasattr(env, "agent_iter"):
        raise TypeError(
            f"a {name} is a turn-based (AEC) env. For one in which all agents act in each cycle, "
            "use pettingzoo.utils.aec_to_parallel(env) with shmvec.integrations.pettingzoo. For a "
            "game with turns, use Tianshou's PettingZooEnv with ShmvecVectorEnv"
        )
    if isinstance(env, VectorEnv) or hasattr(type(env), "step_wait"):
        raise TypeError(
            f"a {name} is a vector env already. Only ShmVectorEnv takes Gymnasium's, and only "
            "ShmVecEnv takes Stable-Baselines3's. Use that class, or have each factory return a "
            "single env, as gymnasium.make does"
        )
    if has_agents:
        raise TypeError(
            f"a {name} has spaces for each agent, so it needs ParallelVectorEnv or "
            "AgentVectorEnv of shmvec.integrations.pettingzoo, or sb3's AgentVecEnv"
        )
    spaces = [getattr(env, each, None) for each in ("observation_space", "action_space")]
    if not has_steps(env):
        return check_is_env(env)
    if not all(isinstance(space, Space) for space in spaces):
        refuse_dm_env(env)
    are_optional &= not hasattr(env, "action_spec")  # which marks robosuite's old interface
    if not all(isinstance(space, Space) or (are_optional and space is None) for space in spaces):
        raise _needs_adapt(env, "it lacks Gymnasium's observation_space or action_space")


def has_steps(env: Any) -> bool:
    """Whether `env` is an env of some kind, with `reset` and `step`, and not the class of one."""
    has_methods = all(callable(getattr(env, name, None)) for name in ("reset", "step"))
    return has_methods and not isinstance(env, type)


def refuse_dm_env(env: Any) -> None:
    """Raises ForeignEnvError for a dm_env, whose `observation_spec` and `action_spec` are methods.

    robosuite's envs have the same names, but their `action_spec` is a property.
    """
    if all(callable(getattr(env, name, None)) for name in ("observation_spec", "action_spec")):
        raise ForeignEnvError(
            f"the {type(env).__name__} is a dm_env, not a Gymnasium env. Install Shimmy, and have "
            "the factory return shimmy.DmControlCompatibilityV0(env)"
        )


def takes_keyword(function: Any, name: str, or_any: bool = False) -> bool:
    """Whether `function` has a parameter called `name`.

    With `or_any`, `**keywords` counts too, and so does a signature that cannot be read.
    """
    with contextlib.suppress(ValueError):
        parameters = inspect.signature(function).parameters
        is_open = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        return name in parameters or (or_any and is_open)
    return or_any


def _needs_adapt(env: Any, reason: str) -> ForeignEnvError:
    return ForeignEnvError(
        f"the factory returned a {type(env).__name__}, which is no Gymnasium env: {reason}. "
        "Have the factory return shmvec.adapt(env)"
    )
