"""Checksums of data, which are the same in every process. Folders store them, so they stay fixed.

No code is read. A function counts only by its name, since a replay shows what it does.
"""

import functools
import hashlib
import inspect
import numbers
import os
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

_MOST_AXES = 8


class Checksummer:
    """Gives the checksum of a value, as 16 hexadecimal digits.

    Equal numbers have the same checksum, whatever their type or dtype. So do a list and an array
    with equal entries.
    """

    def __init__(self) -> None:
        self.has_met_code = False  # whether any value so far has held a function
        self._open: set[int] = set()  # the ids of the values that hold the present one

    def __call__(self, value: Any) -> str:
        digest, is_cycle = hashlib.sha256(), id(value) in self._open
        self._open.add(id(value))
        for part in ["itself"] if is_cycle else self._parts(value):
            data = part if isinstance(part, bytes) else part.encode(errors="backslashreplace")
            digest.update(b"%d:%b" % (len(data), data))
        if not is_cycle:
            self._open.remove(id(value))
        return digest.hexdigest()[:16]

    def _parts(self, value: Any) -> Iterator[str | bytes]:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is None or isinstance(value, numbers.Number | str | bytes):
            yield repr(value)
        elif isinstance(value, os.PathLike):
            yield repr(os.fspath(value))
        elif isinstance(value, Mapping | Set):
            yield "unordered"
            yield from sorted(map(self, value.items() if isinstance(value, Mapping) else value))
        elif (array := _as_floats(value)) is not None:
            yield from (str(array.shape), array.tobytes())
        elif isinstance(value, list | tuple | np.ndarray):
            yield "ordered"
            is_array = isinstance(value, np.ndarray)
            yield from map(self, np.atleast_1d(value).tolist() if is_array else value)
        else:
            self.has_met_code |= inspect.isfunction(value) or inspect.ismethod(value)
            yield self(_contents(value))


def _as_floats(value: Any) -> np.ndarray | None:
    """The value as an array of float64, if it is an array, a tensor or a list that fits in one."""
    first = value
    for _ in range(_MOST_AXES):  # NumPy would follow a list that holds itself without end
        first = first[0] if isinstance(first, list | tuple) and first else first
    if not (isinstance(first, numbers.Number) or hasattr(type(first), "__array__")):
        return None
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError):  # its rows differ in length
        return None
    if array.dtype.kind not in "biuf" or (array.dtype.kind != "f" and (abs(array) > 2**53).any()):
        return None
    return array.astype(np.float64)


def _contents(value: Any) -> Any:
    """The plain data that stands for any other object: what pickling it would keep."""
    if isinstance(value, functools.partial):
        return {"call": value.func, "with": (value.args, value.keywords)}
    if name := getattr(value, "__qualname__", None):  # a class or a function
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
