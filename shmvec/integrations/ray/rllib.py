"""Lets RLlib's env runners step their envs through shmvec."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from shmvec.fronts import conventions
from shmvec.fronts.vector import ShmVectorEnv
from shmvec.integrations.ray.actor import START_METHOD


def register_env(
    name: str, creator: Callable[[dict[str, Any]], gymnasium.Env], **vector_kwargs: Any
) -> None:
    """Like `ray.tune.register_env`. `vector_kwargs` go to each runner's ShmVectorEnv.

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
    options: dict[str, Any] = {"context": START_METHOD} | vector_kwargs
    return ShmVectorEnv([partial(creator, config)] * num_envs, **options)
