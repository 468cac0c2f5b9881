"""make_vec: a ShmVectorEnv from a registered id."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, _find_spec

from shmvec.engine import Options, check_count, may_run_twice
from shmvec.fronts.sharing import default_workers
from shmvec.fronts.vector import ShmVectorEnv
from shmvec.system.resources import usable_cpus

Wrapper = Callable[[gymnasium.Env], gymnasium.Env]
Arguments = tuple[list[Any], dict[str, Any]]  # the factories and options of a ShmVectorEnv

_WORKERS = {"async": None, "sync": 0}  # by vectorization mode
_BATCHED = "vector_entry_point"


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: str | gymnasium.VectorizeMode | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrapper] | None = None,
    **env_kwargs: Any,
) -> ShmVectorEnv:
    """Makes a `ShmVectorEnv` from a registered id, as `gymnasium.make_vec` would.

    Each env gets a process of its own, with one exception. The envs of Gymnasium, ALE and MiniGrid
    are known to be independent, and get `num_workers="auto"`. That goes by the package of the id's
    entry point, and only holds with no render mode, no `reset_ahead`, and no wrapper or function
    from elsewhere, such as a lambda of yours.

    Args:
        id: A registered id or an `EnvSpec`.
        num_envs: How many envs to make.
        vectorization_mode: "async" for a process for each env, or "sync" for all envs in your
            process. A mode that contradicts `num_workers` is a `ValueError`. "vector_entry_point"
            makes the id's own batched envs, and is the default if the id has nothing else. The rows
            are split evenly into a batch for each CPU, or for each of `num_workers`. A seed then
            repeats a run only with the same number of batches. It takes no `wrappers`.
        vector_kwargs: Options for `ShmVectorEnv`, such as `{"num_workers": "auto"}`.
        wrappers: Functions that wrap each env, innermost first.
        **env_kwargs: Arguments for `gymnasium.make`.
    """
    if not isinstance(id, str | EnvSpec):
        raise gymnasium.error.Error(
            f"id must be a string or an EnvSpec, not {type(id).__name__}. For a function that "
            "makes an env, use shmvec.ShmVectorEnv([function] * num_envs)"
        )
    spec = copy.deepcopy(_find_spec(id) if isinstance(id, str) else id)
    # The spec of a vector env carries its settings among the env's arguments.
    kwargs = {**spec.kwargs, **env_kwargs}
    mode = kwargs.pop("vectorization_mode", None)
    mode = _mode(vectorization_mode or mode)
    num_envs = kwargs.pop("num_envs", num_envs)
    vector_kwargs = dict(kwargs.pop("vector_kwargs", vector_kwargs) or {})
    wrappers = list(kwargs.pop("wrappers", wrappers) or [])
    spec.kwargs = {}
    if mode == _BATCHED or (mode is None and spec.entry_point is None):
        env_fns, options = _batches(spec, num_envs, kwargs, wrappers, vector_kwargs)
    else:
        env_fns, options = _singles(spec, num_envs, kwargs, wrappers, vector_kwargs, mode)
    try:
        envs = ShmVectorEnv(env_fns, **options)
    except TypeError as error:
        for name in kwargs.keys() & inspect.signature(ShmVectorEnv).parameters:
            if f"unexpected keyword argument {name!r}" in str(error):
                raise TypeError(
                    f"{spec.id} takes no argument {name!r}. For the vector env's option, pass "
                    f"vector_kwargs={ {name: kwargs[name]} }"
                ) from error
        raise
    recorded = {
        "num_envs": num_envs != 1 and num_envs,
        "vectorization_mode": mode,
        "vector_kwargs": vector_kwargs,
        "wrappers": wrappers,
    }
    envs.spec = copy.copy(spec)
    envs.spec.kwargs = kwargs | {name: value for name, value in recorded.items() if value}
    return envs


def check_single(spec: EnvSpec) -> None:
    """Raises unless a single env can be made from `spec`."""
    if spec.entry_point is None:
        raise gymnasium.error.Error(
            f"{spec.id} has only a vector_entry_point, so there is no single env to make. "
            f"shmvec.make_vec({spec.id!r}, num_envs) runs its batches."
        )


def _singles(
    spec: EnvSpec, count: int, kwargs: Any, wrappers: Any, given: dict[str, Any], mode: str | None
) -> Arguments:
    check_single(spec)
    default = _WORKERS[mode] if mode else default_workers(spec, kwargs, wrappers)
    if given.get("reset_ahead") and not mode:  # a reset would hold up the envs beside it
        default = None
    options: dict[str, Any] = {"num_workers": default} | given
    if mode and (mode == "sync") != (options["num_workers"] == 0):
        raise ValueError(
            f"vectorization_mode={mode!r} contradicts num_workers={options['num_workers']!r}"
        )
    env_fns = [partial(_make, spec, kwargs, wrappers)] * count
    if options.get("reset_ahead") is True and may_run_twice(env_fns, kwargs):
        options["reset_ahead"] = env_fns
    return env_fns, options


def _batches(
    spec: EnvSpec, rows: int, kwargs: Any, wrappers: Any, given: dict[str, Any]
) -> Arguments:
    check_count("num_envs", rows, 1)
    if spec.vector_entry_point is None:
        raise gymnasium.error.Error(f"{spec.id} has no vector_entry_point")
    if wrappers or given.get("reset_ahead"):
        name = "wrappers" if wrappers else "reset_ahead"
        raise ValueError(
            f"{name} needs single envs, and a vector_entry_point makes batches. Pass another "
            "vectorization_mode, or give shmvec.ShmVectorEnv factories that wrap their own batch"
        )
    workers = Options.among(given).num_workers
    if workers is None or isinstance(workers, str):
        count = min(rows, usable_cpus())
    else:
        count = min(rows, max(1, workers + bool(given.get("caller_steps"))))
    if count > 1 and (
        seeds := [key for key in kwargs if "seed" in key and kwargs[key] is not None]
    ):
        raise ValueError(
            f"every batch would get the same {seeds[0]}, and play the same episodes. Seed them "
            "with reset(seed=...), or give shmvec.ShmVectorEnv a factory for each batch"
        )
    sizes = (rows // count + (batch < rows % count) for batch in range(count))
    env_fns = [partial(gymnasium.make_vec, spec, size, _BATCHED, **kwargs) for size in sizes]
    mode = {"autoreset_mode": kwargs["autoreset_mode"]} if "autoreset_mode" in kwargs else {}
    return env_fns, mode | given


def _mode(given: Any) -> str | None:
    mode = given and str(getattr(given, "value", given)).lower()
    if mode and mode not in (*_WORKERS, _BATCHED):
        raise ValueError(
            f'vectorization_mode must be "async", "sync", "{_BATCHED}" or None, not {given!r}'
        )
    return mode


def _make(spec: EnvSpec, kwargs: dict[str, Any], wrappers: Sequence[Wrapper]) -> gymnasium.Env:
    env = gymnasium.make(spec, **kwargs)
    for wrapper in wrappers:
        env = wrapper(env)
    return env
