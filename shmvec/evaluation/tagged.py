"""Stores values as plain JSON, with a second value, the *tag*, that says how to restore the types.

Reading never unpickles, so a folder from someone else runs no code. The price is that only numbers,
strings, arrays and containers are restored. Any other object is kept as its `repr`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np


def to_json(value: Any, exact: bool = False) -> tuple[Any, Any]:
    """The plain value, and its tag. The tag is None wherever JSON keeps the type by itself.

    With `exact`, a value that would not be restored is a TypeError.
    """
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        dtype = np.dtype(float) if value.dtype.char == "g" else value.dtype  # a long double
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return value.astype(dtype).tolist(), ["numpy", dtype.str, shape]
    if value is None or isinstance(value, bool | int | float | str):
        return value, None
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            plain, tags = _each(value.values(), exact)
            return dict(zip(value, plain, strict=True)), ["dict", tags] if any(tags) else None
        plain, tags = _each(value.items(), exact)
        return plain, ["pairs", tags]
    if exact and type(value) not in (list, tuple):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}")
    if isinstance(value, list | tuple):
        plain, tags = _each(value, exact)
        kind = "list" if isinstance(value, list) else "tuple"
        return plain, [kind, tags] if any(tags) or kind == "tuple" else None
    return repr(value), None


def from_json(plain: Any, tag: Any) -> Any:
    if tag is None:
        return plain
    if tag[0] == "numpy":
        array = np.array(plain, tag[1])
        return array[()] if tag[2] is None else array.reshape(tag[2])
    parts = map(from_json, plain.values() if tag[0] == "dict" else plain, tag[1])
    if tag[0] == "dict":
        return dict(zip(plain, parts, strict=True))
    return {"pairs": dict, "list": list, "tuple": tuple}[tag[0]](parts)


def _each(values: Any, exact: bool) -> tuple[list[Any], list[Any]]:
    pairs = [to_json(each, exact) for each in values]
    return [plain for plain, _ in pairs], [tag for _, tag in pairs]
