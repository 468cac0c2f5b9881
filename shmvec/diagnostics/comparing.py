"""Compares the results of two runs that should be equal."""

import copy
import dataclasses
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

FIELDS = ("observation", "reward", "terminated", "truncated", "info")  # of a step's result

_LARGEST_COPY = 4096  # bytes; `digest` replaces a larger array with its checksum


def digest(value: Any) -> Any:
    """A copy with checksums for large arrays, so that a long run of images fits in memory."""
    if isinstance(value, dict):
        return {key: digest(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return tuple(map(digest, value))
    if isinstance(value, np.ndarray) and value.nbytes > _LARGEST_COPY and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes())
    return copy.deepcopy(value)


def differences(a: Any, b: Any, path: str) -> Iterator[str]:
    """The path of each place where two nested values differ. NaN equals NaN."""
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a | b:
            yield from differences(a.get(key), b.get(key), f"{path}[{key!r}]")
    elif _is_nested(a) and _is_nested(b):
        if len(a) != len(b):
            yield path
        for x, y in zip(a, b, strict=False):
            yield from differences(x, y, path)
    elif all(isinstance(x, float | np.ndarray | np.generic) for x in (a, b)):
        if not np.array_equal(a, b, all(np.asarray(x).dtype.kind in "fc" for x in (a, b))):
            yield path
    elif type(a) is type(b) and type(a).__eq__ is object.__eq__:
        return  # this class compares by identity, so even copies would differ
    elif type(a) is type(b) and dataclasses.is_dataclass(a):
        # A dataclass's own == fails if a field holds an array.
        for field in dataclasses.fields(a):
            yield from differences(getattr(a, field.name), getattr(b, field.name), path)
    elif not np.array_equal(a, b):
        yield path


def difference(a: Any, b: Any, path: str) -> str | None:
    """The first of `differences`, if there is one."""
    return next(differences(a, b, path), None)


def _is_nested(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    return is_array or isinstance(value, tuple | list)
