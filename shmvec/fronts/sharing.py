"""Decides whether envs share a process when the user has not chosen `num_workers`.

Many simulators keep one world, one clock or one OpenGL context for each process. Two such envs in
one process silently give wrong data, or hang. So a process for each env is the default, except for
the envs that are known to be independent.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec

from shmvec.engine import NumWorkers

# The packages whose envs and wrappers tests/fronts/test_sharing.py shows to be independent.
INDEPENDENT = ("gymnasium", "ale_py", "minigrid", "shmvec")


def default_workers(
    spec: EnvSpec, kwargs: Mapping[str, Any], wrappers: Iterable[Any] = ()
) -> NumWorkers:
    """The default `num_workers` for `gymnasium.make(spec, **kwargs)` inside `wrappers`.

    The default is "auto" if the env has no render mode, and all of its code comes from the packages
    in `INDEPENDENT`. Otherwise it is None.
    """
    kwargs = {**spec.kwargs, **kwargs}
    code = [spec.entry_point, *wrappers, *filter(callable, kwargs.values())]
    for wrapper in spec.additional_wrappers:
        code += [wrapper.entry_point, *filter(callable, (wrapper.kwargs or {}).values())]
    return "auto" if kwargs.get("render_mode") is None and all(map(_is_known, code)) else None


def _is_known(code: Any) -> bool:
    """Whether `code` comes from a package in `INDEPENDENT`.

    `code` is a class, a function or an entry point such as "package.module:Class".
    """
    if isinstance(code, functools.partial):
        given = filter(callable, (*code.args, *code.keywords.values()))
        return all(map(_is_known, (code.func, *given)))
    module = code.partition(":")[0] if isinstance(code, str) else getattr(code, "__module__", None)
    return str(module).partition(".")[0] in INDEPENDENT
