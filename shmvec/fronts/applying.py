"""What the fronts' `apply` share: which envs are meant, and which calls replace each other."""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from shmvec.engine import Call, Engine


def apply(engine: Engine, call: Call, indices: Any) -> tuple[Any, ...]:
    envs = chosen_envs(indices, engine.num_envs)
    return tuple(engine.call_and_take(dict.fromkeys(envs, call)).values())


def call_of(
    fn: Callable[..., Any], args: Sequence[Any], persist: bool, *, wrapped: bool = False
) -> Call:
    """`wrapped` says that the user's env lies inside a wrapper of shmvec's."""
    if not callable(fn):
        raise TypeError(f"fn must be a function of an env, not {fn!r}")
    name = getattr(fn, "__name__", type(fn).__name__)
    function, arguments = (_inside, (fn, *args)) if wrapped else (fn, tuple(args))
    return Call(name, function, arguments, _setting(fn, args) if persist else None, by_value=True)


def chosen_envs(indices: Any, count: int) -> list[int]:
    """From None for all, one number, or several."""
    if indices is None:
        return list(range(count))
    ids = np.atleast_1d(list(indices) if np.iterable(indices) else indices)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"indices must be integers, not {indices!r}; for a mask, use flatnonzero")
    for env in ids[(ids < 0) | (ids >= count)]:
        raise ValueError(f"there is no env {env}: the ids are 0 to {count - 1}")
    for env in np.flatnonzero(np.bincount(ids.astype(np.intp)) > 1):
        raise ValueError(f"env {env} is named twice")
    return ids.tolist()


def _setting(fn: Any, args: Sequence[Any]) -> Hashable:
    """What a call sets, as opposed to the value that it sets it to.

    That is the function, with the names among its arguments: strings before the last argument, as
    in `setattr(env, "gain", 2)`, the keys of a dict, and keywords.
    """
    keywords: list[str] = []
    while isinstance(fn, functools.partial):
        fn, args, keywords = fn.func, [*fn.args, *args], [*keywords, *fn.keywords]
    if isinstance(fn, operator.methodcaller):
        recipe: Any = fn.__reduce__()  # only this shows the arguments that it holds
        return repr(fn).split("'")[1], _setting(*recipe[:2])
    names = [each for each in args[:-1] if isinstance(each, str)]
    keys = [key for each in args if isinstance(each, Mapping) for key in each]
    return _identity(fn), *names, frozenset([*keys, *keywords])


def _identity(fn: Any) -> Hashable:
    """It stays the same when a loop makes a lambda anew, or a notebook runs a `def` again."""
    if getattr(fn, "__name__", None) == "<lambda>":
        return fn.__code__
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    return getattr(named, "__module__", None), named.__qualname__


def _inside(wrapper: Any, fn: Callable[..., Any], *args: Any) -> Any:
    return fn(wrapper.env, *args)
