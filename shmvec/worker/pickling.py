"""Pickles the values that cross between the caller and its workers, keeping their types intact."""

import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

Dumps = Callable[[Any], bytes]
# A reducer returns what `__reduce__` would, or None for a value that it leaves alone.
_Reducer = Callable[[Any], Any]


def _dumps_with(base: Any, *reducers: _Reducer) -> Dumps:
    """Returns a `dumps` that tries `reducers` on each value, and then the Pickler class `base`."""
    own = getattr(base, "reducer_override", lambda self, value: NotImplemented)

    class Pickler(base):
        def reducer_override(self, value: Any) -> Any:
            return next(filter(None, (each(value) for each in reducers)), None) or own(self, value)

    def dumps(value: Any) -> bytes:
        Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        return file.getvalue()

    return dumps


def _either(first: Dumps, fallback: Dumps, value: Any) -> bytes:
    try:
        return first(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return fallback(value)


def _from_main(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), sys.modules["__main__"])


def _by_name(value: Any) -> Any:
    """A reducer that pickles a class of `__main__` by its name.

    A spawned worker has copies of the classes in the caller's `__main__`. The name makes the caller
    load the original class, and not another copy.
    """
    in_main = isinstance(value, type) and value.__module__ == "__main__"
    return (
        (_from_main, (value.__qualname__,)) if in_main and "<" not in value.__qualname__ else None
    )


def _as_constant(value: Any) -> Any:
    """A reducer that pickles a large array whose items are all equal as that one number.

    A Box has four arrays as large as an observation, and each usually repeats a single number.
    """
    plain = type(value) is np.ndarray and value.dtype.kind in "biuf" and value.flags.c_contiguous
    if plain and value.size > 1024:
        data = value.tobytes()
        if data.startswith(memoryview(data)[value.itemsize :]):
            return np.full, (value.shape, value.flat[0], value.dtype)
    return None


_plain = functools.partial(pickle.dumps, protocol=pickle.HIGHEST_PROTOCOL)
# Replies never pickle a class by value: the caller would get a copy that fails `isinstance`.
dumps_reply: Dumps = functools.partial(_either, _plain, _dumps_with(pickle.Pickler, _by_name))
# Spaces and metadata may hold lambdas, as MiniGrid's mission space does.
_with_lambdas = _dumps_with(cloudpickle.Pickler, _by_name, _as_constant)
dumps_description = functools.partial(
    _either, _dumps_with(pickle.Pickler, _as_constant), _with_lambdas
)


def caller_dumps(shares_main: bool) -> tuple[Dumps, Dumps]:
    """Returns the caller's two `dumps`: for the values in commands, and for the user's functions.

    If the workers do not share the caller's `__main__`, all that is defined there is pickled by
    value. The user's functions in `__main__` are always pickled by value, since a notebook may
    define or change them after the workers have started. The classes that the workers have
    inherited are pickled by name, so that `isinstance` works.
    """
    if not shares_main:
        return cloudpickle.dumps, cloudpickle.dumps
    inherited = {  # each class is kept alive, so that no other object gets its id
        id(value): value
        for name, value in list(vars(sys.modules["__main__"]).items())
        if issubclass(type(value), type) and name == value.__qualname__
    }
    code = _dumps_with(
        cloudpickle.Pickler, lambda value: id(value) in inherited and _by_name(value)
    )
    return functools.partial(_either, _plain, cloudpickle.dumps), code
