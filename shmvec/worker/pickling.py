"""How objects cross between the caller and its workers with their types intact."""

import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

Dumps = Callable[[Any], bytes]
_Reducer = Callable[[Any], Any]  # as `__reduce__`, or None for a value that it leaves alone


def _dumps_with(base: Any, *reducers: _Reducer) -> Dumps:
    """That of the Pickler `base`, after `reducers` have had their turn at each value."""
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
    """A spawned worker has copies of the caller's __main__ classes. This names the originals."""
    in_main = isinstance(value, type) and value.__module__ == "__main__"
    return (
        (_from_main, (value.__qualname__,)) if in_main and "<" not in value.__qualname__ else None
    )


def _as_constant(value: Any) -> Any:
    """A Box has four arrays as large as an observation, and each mostly holds one number."""
    plain = type(value) is np.ndarray and value.dtype.kind in "biuf" and value.flags.c_contiguous
    if plain and value.size > 1024:
        data = value.tobytes()
        if data.startswith(memoryview(data)[value.itemsize :]):
            return np.full, (value.shape, value.flat[0], value.dtype)
    return None


_plain = functools.partial(pickle.dumps, protocol=pickle.HIGHEST_PROTOCOL)
# Replies never copy a class: the caller would get a look-alike that fails `isinstance`.
dumps_reply: Dumps = functools.partial(_either, _plain, _dumps_with(pickle.Pickler, _by_name))
# Spaces and metadata may hold lambdas, as MiniGrid's mission space does.
_with_lambdas = _dumps_with(cloudpickle.Pickler, _by_name, _as_constant)
dumps_description = functools.partial(
    _either, _dumps_with(pickle.Pickler, _as_constant), _with_lambdas
)


def caller_dumps(shares_main: bool) -> tuple[Dumps, Dumps]:
    """For the values in commands, and for the user's functions.

    Workers that do not share the caller's __main__ get all that is defined there by value. The
    user's functions always go by value, since a notebook may define or change them later. The
    classes that workers have inherited go by name, for `isinstance`.
    """
    if not shares_main:
        return cloudpickle.dumps, cloudpickle.dumps
    inherited = {  # each class is kept so that its id stays its own
        id(value): value
        for name, value in list(vars(sys.modules["__main__"]).items())
        if issubclass(type(value), type) and name == value.__qualname__
    }
    code = _dumps_with(
        cloudpickle.Pickler, lambda value: id(value) in inherited and _by_name(value)
    )
    return functools.partial(_either, _plain, cloudpickle.dumps), code
