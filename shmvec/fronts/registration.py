"""make_vec: a ShmVectorEnv from a registered id."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, _find_spec

from shmvec.fronts.vector import ShmVectorEnv

Wrapper = Callable[[gymnasium.Env], gymnasium.Env]


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    *,
    wrappers: Sequence[Wrapper] | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    **env_kwargs: Any,
) -> ShmVectorEnv:
    """A ShmVectorEnv of `num_envs` envs with a registered `id`, like `gymnasium.make_vec`.

    Each is `gymnasium.make(id, **env_kwargs)` inside `wrappers`, innermost first. `vector_kwargs`
    go to ShmVectorEnv, with num_workers="auto" by default.
    """
    if not isinstance(id, str | EnvSpec):
        raise gymnasium.error.Error(f"id must be a string or an EnvSpec, not {type(id).__name__}")
    spec = copy.deepcopy(_find_spec(id) if isinstance(id, str) else id)
    # The spec of a vector env carries its settings among the env's arguments.
    kwargs = {**spec.kwargs, **env_kwargs}
    kwargs.pop("vectorization_mode", None)
    num_envs = kwargs.pop("num_envs", num_envs)
    vector_kwargs = dict(kwargs.pop("vector_kwargs", vector_kwargs) or {})
    wrappers = list(kwargs.pop("wrappers", wrappers) or [])
    spec.kwargs = {}

    try:
        envs = ShmVectorEnv(
            [partial(_make, spec, kwargs, wrappers)] * num_envs,
            **{"num_workers": "auto", **vector_kwargs},
        )
    except TypeError as error:
        for name in kwargs.keys() & inspect.signature(ShmVectorEnv).parameters:
            if f"unexpected keyword argument {name!r}" in str(error):
                raise TypeError(
                    f"{spec.id} takes no argument {name!r}. For the vector env's option, pass "
                    f"vector_kwargs={ {name: kwargs[name]} }"
                ) from error
        raise
    recorded = {"num_envs": num_envs != 1 and num_envs, "vector_kwargs": vector_kwargs}
    envs.spec = copy.copy(spec)
    envs.spec.kwargs = kwargs | {k: v for k, v in (recorded | {"wrappers": wrappers}).items() if v}
    return envs


def _make(spec: EnvSpec, kwargs: dict[str, Any], wrappers: Sequence[Wrapper]) -> gymnasium.Env:
    env = gymnasium.make(spec, **kwargs)
    for wrapper in wrappers:
        env = wrapper(env)
    return env
