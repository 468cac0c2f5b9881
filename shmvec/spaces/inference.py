"""A space for observations of which only one example is known."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

_LONGEST_TEXT = 1 << 16
_PRINTABLE = "".join(map(chr, range(32, 127))) + "\t\n"


def space_of(observation: Any, path: str = "observation") -> Space:
    """The widest space with the example's structure, shapes and dtypes.

    Dicts and tuples become Dict and Tuple, a string Text, and numbers or lists of them a Box.
    """
    if isinstance(observation, Mapping):
        parts = [(key, space_of(part, f"{path}[{key!r}]")) for key, part in observation.items()]
        return spaces.Dict(parts)  # given as pairs, the keys keep their order
    if isinstance(observation, tuple):
        return spaces.Tuple(space_of(part, f"{path}[{i}]") for i, part in enumerate(observation))
    if isinstance(observation, str):
        return spaces.Text(_LONGEST_TEXT, min_length=0, charset=_PRINTABLE)
    array = np.asarray(observation)
    dtype: Any = array.dtype.newbyteorder("=")
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, array.shape, dtype)
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, array.shape, dtype)
    if dtype.kind == "b":
        return spaces.Box(0, 1, array.shape, dtype)
    raise TypeError(
        f"cannot infer a space for {path}, which is a {type(observation).__name__}. It may hold "
        "numbers, arrays and strings, in dicts and tuples"
    )
