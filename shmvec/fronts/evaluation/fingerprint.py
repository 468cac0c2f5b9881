"""A digest of trials and settings, which tells whether a folder holds the same evaluation.

The digest of a value is the same in every process.
"""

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
_DATA = (numbers.Number, str, bytes, np.generic, np.ndarray, set, frozenset)


def fingerprint(value: Any, outer: tuple[int, ...] = ()) -> str:
    """A digest of `value`, as 16 hexadecimal digits.

    Equal numbers have the same digest, whatever their type or dtype. So do a list and an array with
    equal entries. A function's digest covers its code, its defaults and the data that it reads from
    outside. `outer` has the ids of the values that hold this one, for detecting cycles.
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
    """The value as an array of float64, if it is an array, a tensor or a list that fits in one."""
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
    """Guesses whether the value is an array of numbers, from the first entry of each list.

    The search stops after _MOST_AXES levels, whereas NumPy could go on without end.
    """
    for _ in range(_MOST_AXES):
        if isinstance(value, list | tuple) and value:
            value = value[0]
    return isinstance(value, numbers.Number) or hasattr(type(value), "__array__")


def _contents(value: Any) -> Any:
    if isinstance(value, functools.partial):
        return {"call": value.func, "with": (value.args, value.keywords)}
    if isinstance(value, CodeType):
        return {"code": value.co_code, "with": (value.co_argcount, value.co_names, value.co_consts)}
    if inspect.ismethod(value):
        return {"call": value.__func__, "with": _data_in(getattr(value.__self__, "__dict__", {}))}
    if inspect.isfunction(value):
        defaults = value.__defaults__, value.__kwdefaults__
        return {"call": value.__code__, "with": (*defaults, _read_by(value))}
    if name := getattr(value, "__qualname__", None):  # a class, or a compiled function
        return name
    try:
        recipe = value.__reduce_ex__(2)
    except Exception:
        # An object that cannot be pickled, such as a lock, holds nothing that outlasts the process.
        return type(value).__qualname__
    if isinstance(recipe, str):
        return recipe
    items = [list(each or ()) for each in recipe[3:5]]  # the items, if it is a list or a dict
    return {"class": type(value).__qualname__, "state": (recipe[1:3], items)}


def _read_by(function: Any) -> dict[str, Any]:
    """The data that `function` reads from outside, as in `LIMIT` or `args.limit`, and its helpers.

    A helper is a function of the same module. Any other object is left out, since it may well
    differ from run to run, as a logger or a counter does.
    """
    outer = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            outer[name] = cell.cell_contents
    found = {}
    for first, *attributes in _dotted_names(function.__code__):
        with contextlib.suppress(Exception):  # the name is a builtin, or a property fails
            value = functools.reduce(getattr, attributes, outer[first])
            is_helper = inspect.isfunction(value) and value.__globals__ is function.__globals__
            found[".".join([first, *attributes])] = value if is_helper else _data_in(value)
    return {name: value for name, value in found.items() if value is not None}


def _dotted_names(code: CodeType) -> list[list[str]]:
    """Each variable from outside that the code loads, with the attributes that it takes of it."""
    names: list[list[str]] = []
    is_open = False
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            names.append([each.argval])
            is_open = True
        elif is_open and each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval != "get":
            # "get" is left out, since `limits.get(task)` reads the dict itself.
            names[-1].append(each.argval)
        else:
            is_open = False
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return names + [name for each in inner for name in _dotted_names(each)]


def _data_in(value: Any) -> Any:
    """`value`, with None in place of all but numbers, strings, arrays and plain containers."""
    if type(value) is dict:
        return {key: _data_in(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_data_in, value))
    return value if isinstance(value, _DATA) else None
