"""Lets RLlib's env runners step their envs through shmvec."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from shmvec.fronts import conventions
from shmvec.fronts.vector import ShmVectorEnv
from shmvec.integrations.ray.actor import CONTEXT


def register_env(
    name: str, creator: Callable[[dict[str, Any]], gymnasium.Env], **vector_kwargs: Any
) -> None:
    """Like `ray.tune.register_env`. `vector_kwargs` go to each runner's ShmVectorEnv.

    `creator` gets an EnvContext with the runner's `worker_index` and the env's `vector_index`.
    The algorithm's config needs `gym_env_vectorize_mode="vector_entry_point"`.
    """
    from ray import tune

    mode = conventions.autoreset_mode(vector_kwargs.get("autoreset_mode", "NextStep"))
    if mode != AutoresetMode.NEXT_STEP:
        raise ValueError(
            "RLlib assumes the autoreset mode NextStep, and would learn from wrong data"
        )
    tune.register_env(name, partial(_vector_env, creator, vector_kwargs))


def _vector_env(
    creator: Any, vector_kwargs: dict[str, Any], config: dict[str, Any]
) -> ShmVectorEnv:
    config = dict(config)
    if "num_envs" not in config:
        raise ValueError(
            'this env needs config.env_runners(gym_env_vectorize_mode="vector_entry_point")'
        )
    num_envs = config.pop("num_envs")
    options: dict[str, Any] = {"context": CONTEXT} | vector_kwargs
    runner = _runners_context()
    contexts = [runner.copy_with_overrides(config, vector_index=env) for env in range(num_envs)]
    return ShmVectorEnv([partial(creator, context) for context in contexts], **options)


def _runners_context() -> Any:
    """RLlib turns it into a plain dict as it calls us, so it is only in the calling frames."""
    from ray.rllib.env.env_context import EnvContext

    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(context := frame.f_locals.get("env_ctx"), EnvContext):
            return context
    return EnvContext({}, worker_index=0)
