"""What every front has: `apply`, `stats` and `worker_pids`."""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from gymnasium.error import ClosedEnvironmentError

from shmvec.engine import Call, Engine, results_of_calls

_Self = TypeVar("_Self")


class Front:
    _engine: Engine
    env_fns: list[Any]

    @property
    def worker_pids(self) -> tuple[int, ...]:
        """For each env, the process that holds it."""
        return self._engine.worker_pids

    def apply(
        self, fn: Callable[..., Any], /, *args: Any, indices: Any = None, persist: bool = False
    ) -> tuple[Any, ...]:
        """Runs `fn(env, *args)` where each env lives, and returns the results.

        `indices` is an env's number, several in the order wanted, or None for all. With a bad one,
        or an env whose step is still to be returned, nothing runs and it raises ValueError.

        With `persist`, a restarted env gets the call again, unless a later call has replaced it.
        That is one of the same function, with the same strings before the last argument:
        `apply(setattr, "a", 1)` only replaces an earlier value of "a".
        """
        if not callable(fn):
            raise TypeError(f"fn must be a function of an env, not {fn!r}")
        name = getattr(fn, "__name__", type(fn).__name__)
        call = Call(name, fn, args, _setting(fn, args) if persist else None, is_users=True)
        return tuple(self._call(indices, call))

    def stats(self) -> dict[str, np.ndarray]:
        """What each env has done so far, as arrays with one entry for each.

        They count its "steps", ended "episodes", "resets" and "restarts", and the "step_seconds"
        and "reset_seconds" that it took. It asks no env, so it works at any time.
        """
        return self._engine.stats()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self: Any, *exception: object) -> None:
        self.close()

    def _call(self, indices: Any, call: Call) -> Sequence[Any]:
        """The other envs' outcomes stay where they are. After an error, no call is pending."""
        engine, envs = self._engine, chosen_envs(indices, len(self.env_fns))
        idle = not engine.find("pending", envs)
        try:
            engine.send(dict.fromkeys(envs, call))
            return results_of_calls(engine, envs)
        except BaseException:
            with contextlib.suppress(ClosedEnvironmentError):
                engine.cancel(engine.find("call", envs) if idle else [])
            raise


@contextlib.contextmanager
def closing_on_error(front: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        front.close()
        raise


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
