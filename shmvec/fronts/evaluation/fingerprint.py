"""A digest of trials and settings that is the same in every process, for telling folders apart."""

import contextlib
import dis
import functools
import hashlib
import inspect
import numbers
import os
from collections.abc import Iterator, Mapping, Set
from types import CodeType
from typing import Any

import numpy as np

_MOST_AXES = 8
_CONSTANTS = (numbers.Number, str, bytes, tuple, np.generic)


def fingerprint(value: Any, outer: tuple[int, ...] = ()) -> str:
    """Equal numbers count as equal, whatever their type or dtype. So do lists and arrays.

    A function counts by its code, its defaults and the numbers and strings that it reads. `outer`
    has the ids of the values that hold this one.
    """
    digest = hashlib.sha256()
    for part in _parts(value, outer):
        data = part if isinstance(part, bytes) else part.encode(errors="backslashreplace")
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return digest.hexdigest()[:16]


def _parts(value: Any, outer: tuple[int, ...]) -> Iterator[str | bytes]:
    def inner(each: Any) -> str:
        return fingerprint(each, (*outer, id(value)))

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, numbers.Number | str | bytes):
        yield repr(value)
    elif id(value) in outer:
        yield "itself"
    elif isinstance(value, os.PathLike):
        yield repr(os.fspath(value))
    elif isinstance(value, Mapping | Set):
        yield "unordered"
        yield from sorted(map(inner, value.items() if isinstance(value, Mapping) else value))
    elif (array := _numbers(value)) is not None:
        yield from (str(array.shape), array.tobytes())
    elif isinstance(value, list | tuple | np.ndarray):
        yield "ordered"
        yield from map(
            inner, value.tolist() if isinstance(value, np.ndarray) and value.ndim else value
        )
    else:
        yield inner(_contents(value))


def _numbers(value: Any) -> np.ndarray | None:
    """An array of float64, if the value is an array, a tensor or a list that this can hold."""
    if not _may_be_numbers(value):
        return None
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError):  # its rows differ in length
        return None
    if array.dtype.kind not in "biuf" or (array.dtype.kind != "f" and (abs(array) > 2**53).any()):
        return None
    return array.astype(np.float64)


def _may_be_numbers(value: Any) -> bool:
    """Only looks at the first entry of each list, and not without end, as NumPy would."""
    for _ in range(_MOST_AXES):
        if isinstance(value, list | tuple) and value:
            value = value[0]
    return isinstance(value, numbers.Number) or hasattr(type(value), "__array__")


def _contents(value: Any) -> Any:
    if isinstance(value, functools.partial):
        return {"call": value.func, "with": (value.args, value.keywords)}
    if isinstance(value, CodeType):
        return {"code": value.co_code, "names": value.co_names, "constants": value.co_consts}
    if inspect.ismethod(value):
        return value.__func__
    if inspect.isfunction(value):
        defaults = value.__defaults__, value.__kwdefaults__
        return {"call": value.__code__, "with": (*defaults, _constants_of(value))}
    if name := getattr(value, "__qualname__", None):  # a class, or a compiled function
        return name
    try:
        recipe = value.__reduce_ex__(2)
    except Exception:  # it cannot be pickled, like a lock, and then holds nothing that lasts
        return type(value).__qualname__
    if isinstance(recipe, str):
        return recipe
    items = [list(each or ()) for each in recipe[3:5]]  # those of a list or a dict
    return {"class": type(value).__qualname__, "state": (recipe[1:3], items)}


def _constants_of(function: Any) -> dict[str, Any]:
    """The variables of its module and of outer functions that it reads, if they cannot change."""
    code = function.__code__
    loaded = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    found = {name: function.__globals__.get(name) for name in loaded}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return {name: each for name, each in found.items() if isinstance(each, _CONSTANTS)}
