"""The methods that every front has: `apply`, `stats`, `worker_pids` and `close`."""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from shmvec.engine import Call, Engine, check_seconds, chosen_rows

_Self = TypeVar("_Self")


class Front:
    """The base of every class that offers the engine to users."""

    _engine: Engine
    env_fns: list[Any]

    @property
    def worker_pids(self) -> tuple[int, ...]:
        """For each env, the id of the process that holds it."""
        return self._engine.worker_pids

    def apply(
        self, fn: Callable[..., Any], /, *args: Any, indices: Any = None, persist: bool = False
    ) -> tuple[Any, ...]:
        """Runs `fn(env, *args)` in the process of each env, and returns the results.

        If `fn` raises in one env, or a worker dies with no restart left, `apply` raises too. `fn`
        may already have run in other envs, and is not undone there; with `persist`, it persists
        there. A pool raises `ValueError` for an env whose result is pending, so receive that first.
        A manager does so for a pending step, and waits for a pending reset.

        Args:
            fn: Gets the env as your factory returned it, wrappers and all. A lambda, or a function
                of your script or notebook, travels as it is at the call, with copies of the globals
                that it uses.
            *args: Further arguments. They and the results are copies, so keep state on the env.
            indices: An env's number, several in the order of the results, or None for all. With an
                unknown, repeated or negative one, nothing runs; only `ShmVecEnv` allows the last
                two.
            persist: Whether a restarted env gets the call again, before its first reset.

        Persistent calls run again in their order. A later call replaces an earlier one that has the
        same function and the same names, so a curriculum does not pile up. For example,
        `apply(setattr, "a", 1)` replaces an earlier value of "a", and leaves "b" alone.

        - The names are the strings before the last argument, the keys of a dict, and a `partial`'s
          keywords. All else counts as a value, including what a lambda has captured.
        - The same function is one with the same module and name, or the same lambda in the source.
          A `partial` counts as its function, and a callable object as its class.
        """
        if not callable(fn):
            raise TypeError(f"fn must be a function of an env, not {fn!r}")
        name = getattr(fn, "__name__", type(fn).__name__)
        call = Call(name, fn, args, _setting(fn, args) if persist else None, is_users=True)
        return tuple(self._call(indices, call))

    def stats(self) -> dict[str, np.ndarray]:
        """Returns each env's totals since the start, as a dict of arrays with an entry for each.

        - "steps" and "resets" count the env's calls that returned. An autoreset counts as a reset.
        - "episodes" counts those that the env has terminated or truncated.
        - "restarts" includes those that the env shared with a worker that died.
        - "step_seconds" and "reset_seconds" are the time inside those calls, wrappers included.

        The totals survive restarts. Reading them asks no env, so it works while a call is pending.
        Except on a manager, it also works after `close()`. An env whose calls average under 3 µs is
        timed only once in 61 calls after its first 10,000, so a single stall between two samples is
        missed there.
        """
        return self._engine.stats()

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Closes the envs and ends the workers. Results that are still to come are dropped.

        It may be called again, and a `with` block calls it at its end.

        Args:
            timeout: Replaces `close_timeout`, and also bounds the whole call, to within 0.6 s.
                After half of that time, a worker gives up on a slow env and closes its others.
            terminate: Kills the workers at once, as Ctrl-C during `close()` does.
        """
        if timeout is not None:
            check_seconds("timeout", timeout := max(0, timeout))
        self._end(0 if terminate else timeout)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, indices: Any, call: Call) -> Sequence[Any]:
        """Runs `call` in the envs `indices`, and leaves the other envs' outcomes for later."""
        return self._engine.call(dict.fromkeys(chosen_rows(indices, len(self.env_fns)), call))

    def _end(self, timeout: float | None) -> None:
        """Closes the engine. A front that has more to do at its end extends this."""
        self._engine.close(timeout)


@contextlib.contextmanager
def closing_on_error(front: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        front.close()
        raise


def _setting(fn: Any, args: Sequence[Any]) -> Hashable:
    """Returns a key for what a call sets, whatever value it sets that to.

    The key is the function, with the names among its arguments: strings before the last argument,
    as in `setattr(env, "gain", 2)`, the keys of a dict, and keywords.
    """
    keywords: list[str] = []
    while isinstance(fn, functools.partial):
        fn, args, keywords = fn.func, [*fn.args, *args], [*keywords, *fn.keywords]
    if isinstance(fn, operator.methodcaller):
        recipe: Any = fn.__reduce__()  # the only way to read a methodcaller's arguments
        return repr(fn).split("'")[1], _setting(*recipe[:2])
    names = [each for each in args[:-1] if isinstance(each, str)]
    keys = [key for each in args if isinstance(each, Mapping) for key in each]
    return _identity(fn), *names, frozenset([*keys, *keywords])


def _identity(fn: Any) -> Hashable:
    """Names a function in a way that survives a loop making its lambda anew, or a second `def`."""
    if getattr(fn, "__name__", None) == "<lambda>":
        return fn.__code__
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    return getattr(named, "__module__", None), named.__qualname__
