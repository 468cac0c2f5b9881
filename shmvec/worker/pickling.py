"""Pickles the values that cross between the caller and its workers, keeping their types intact."""

import contextlib
import functools
import io
import pickle
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

from shmvec.worker import generated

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
    """A reducer that pickles a class or a function of `__main__` by its name.

    A worker may have copies of those in the caller's `__main__`. The name makes the caller load the
    original, and not another copy.
    """
    in_main = isinstance(value, type | FunctionType) and value.__module__ == "__main__"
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
_with_names = _dumps_with(pickle.Pickler, _by_name, generated.as_replaced)
dumps_reply: Dumps = functools.partial(_either, _plain, _with_names)


def _with_definition(value: Any) -> Any:
    return generated.with_definition(value, _with_lambdas)


def _class_by_name(value: Any) -> Any:
    """As `_by_name`, unless the class is missing from its module, as a generated one can be."""
    is_found = isinstance(value, type) and hasattr(sys.modules["__main__"], value.__name__)
    return _by_name(value) if is_found else None


# Spaces and metadata may hold lambdas, as MiniGrid's mission space does.
_with_lambdas = _dumps_with(cloudpickle.Pickler, _with_definition, _class_by_name, _as_constant)
dumps_description = functools.partial(
    _either, _dumps_with(pickle.Pickler, _with_definition, _as_constant), _with_lambdas
)


def _with_cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _cached_by_value(value: Any) -> Any:
    """A reducer for a function of `__main__` under `lru_cache`, which would go by its name."""
    if type(value) is functools._lru_cache_wrapper and value.__module__ == "__main__":
        return _with_cache, (value.__wrapped__, value.cache_parameters())
    return None


def _can_pickle(value: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(cloudpickle.dumps(value))
    return False


def sendable(value: Any) -> Any:
    """Returns the value if it survives pickling, and otherwise its `repr`."""
    try:
        pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return repr(value)
    return value


def caller_dumps(shares_main: bool) -> tuple[Dumps, Dumps]:
    """Returns the caller's two `dumps`: for the values in commands, and for the user's functions.

    The functions of `__main__` are pickled by value, since a notebook may define or change them
    after the workers have started. So are its classes, except for those that the workers have
    inherited, if they share the caller's `__main__`. Those go by name, so that `isinstance` works.
    """
    main = dict(vars(sys.modules["__main__"])) if shares_main else {}
    inherited = {  # each is kept alive, so that no other object gets its id
        id(value): value
        for name, value in main.items()
        if issubclass(type(value), type | FunctionType) and name == value.__qualname__
    }
    names = {id(value): name for name, value in main.items()}

    def by_name_if(kinds: Any) -> _Reducer:
        return lambda value: id(value) in inherited and isinstance(value, kinds) and _by_name(value)

    def if_uncopyable(value: Any) -> Any:
        """Gives the worker's own copy of a global such as a lock or an open file."""
        name = names.get(id(value), "")
        is_global = getattr(sys.modules["__main__"], name, None) is value
        if is_global and not (isinstance(value, FunctionType) or _can_pickle(value)):
            return _from_main, (name,)
        return None

    with_ = functools.partial(_dumps_with, cloudpickle.Pickler, generated.as_received)
    by_value = with_(by_name_if(type), _cached_by_value)
    code = functools.partial(
        _either, by_value, with_(by_name_if(type), _cached_by_value, if_uncopyable)
    )
    all_by_name = with_(by_name_if(type | FunctionType))

    def dumps(value: Any) -> bytes:
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
            if (
                shares_main
                and not generated.received
                and b"__main__" not in (data := _plain(value))
            ):
                return data  # plain pickling is quicker, and here gives the same
        try:
            return code(value)
        except Exception:  # a function may use a global dict or list that holds a lock
            return all_by_name(value)

    return dumps, code
