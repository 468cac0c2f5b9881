"""Gymnasium's spaces for envs that have none: from an example, or from a space of the old Gym."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from shmvec.spaces.tree import Part, SpaceTree, Subspaces

# A space for values of any kind. It has no fixed size, so shmvec passes its values on as they are.
ANYTHING = spaces.Sequence(spaces.Discrete(1))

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


def from_gym(space: Any, unknown: Space | None = None) -> Space:
    """Converts a space of the old Gym to Gymnasium's. Gym need not be installed here.

    A part that has no counterpart becomes `unknown`. If `unknown` is None, such a part raises
    TypeError.
    """

    def converted(part: Part, children: dict[Any, Space]) -> Space:
        old, kinds = part.space, _gym_classes(part.space)
        if isinstance(old, Space):
            return old
        if "Dict" in kinds:
            return spaces.Dict(list(children.items()))
        if "Tuple" in kinds:
            return spaces.Tuple(children.values())
        if "Box" in kinds:
            return spaces.Box(old.low, old.high, old.shape, old.dtype)
        if "Discrete" in kinds:
            return spaces.Discrete(old.n, start=getattr(old, "start", 0))
        if "MultiDiscrete" in kinds:
            return spaces.MultiDiscrete(old.nvec, old.dtype)
        if "MultiBinary" in kinds:
            return spaces.MultiBinary(old.n)
        if unknown is None:
            raise TypeError(f"{part.path} is a {type(old).__name__}, which is no known space")
        return unknown

    return SpaceTree(space, "the space", _in_gym_containers).fold(converted)


def _gym_classes(space: Any) -> set[str]:
    return {cls.__name__ for cls in type(space).__mro__ if cls.__module__.startswith("gym.")}


def _in_gym_containers(part: Part) -> Subspaces | None:
    if "Dict" in (kinds := _gym_classes(part.space)):
        return part.space.spaces.items()
    return enumerate(part.space.spaces) if "Tuple" in kinds else None
