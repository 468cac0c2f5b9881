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
    """Registers an env with RLlib, so that each env runner steps it in a `ShmVectorEnv`.

    The algorithm's config needs `gym_env_vectorize_mode="vector_entry_point"`. Workers do not
    import your script, so it needs no `__main__` guard. The envs are closed even when Ray kills the
    runner.

    Args:
        name: The env's name, as for `ray.tune.register_env`.
        creator: Makes an env from an `EnvContext`, which has `worker_index` and `vector_index`.
        **vector_kwargs: Options for `ShmVectorEnv`. By default each env has a process of its own.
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
    """Finds the runner's EnvContext in the calling frames, since RLlib passes a plain dict."""
    from ray.rllib.env.env_context import EnvContext

    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(context := frame.f_locals.get("env_ctx"), EnvContext):
            return context
    return EnvContext({}, worker_index=0)
