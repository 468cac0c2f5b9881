"""Which spaces a recording can hold, and their form as JSON."""

import re
import string
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from shmvec.spaces.layout import adapter_of
from shmvec.spaces.tree import ARRAY_SPACES, STAND_IN, Part, SpaceTree, Subspaces, in_containers

Leaves = list[np.ndarray]  # one array for each leaf; Text is an array of objects


_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def stored_space(space: Space, name: str) -> Space:
    """The space that values of `space` are stored as.

    A registered space is replaced by its storage space, and any other space of strings by Text.
    """

    def split(part: Part) -> Subspaces | None:
        if is_registered(part.space) and (adapter := adapter_of(part.space)):
            return [(STAND_IN, adapter.storage(part.space))]
        return in_containers(part)

    def stored(part: Part, inner: dict[Any, Space]) -> Space:
        if STAND_IN in inner:
            return inner[STAND_IN]
        if isinstance(part.space, spaces.Dict):
            return spaces.Dict(list(inner.items()))
        if isinstance(part.space, spaces.Tuple):
            return spaces.Tuple(inner.values())
        if is_text(part.space) and not isinstance(part.space, spaces.Text):
            return spaces.Text(4096, min_length=0, charset=string.printable)
        return part.space

    return SpaceTree(space, name, split).fold(stored)


def storable_tree(space: Space, name: str) -> SpaceTree:
    """The space's tree. Raises TypeError, with the path, for a part that cannot be recorded."""
    tree = SpaceTree(space, name)
    for part in tree:
        if reason := _objection(part.space):
            raise TypeError(f"{part.path} cannot be recorded: {reason}")
    return tree


def is_text(leaf: Space) -> bool:
    """Whether the leaf is a space of strings, such as Text or MiniGrid's missions."""
    return leaf.shape is None and leaf.dtype is not None and leaf.dtype.kind == "U"


def is_registered(space: Any) -> bool:
    """Whether the space is stored through the adapter that it was registered with.

    A subclass of a space that the format knows is stored as that space, even if it is registered.
    """
    known = (*ARRAY_SPACES, spaces.Text, spaces.Dict, spaces.Tuple)
    return not isinstance(space, known) and adapter_of(space) is not None


def are_storable_strings(values: Iterable[Any]) -> bool:
    return all(isinstance(text, str) and not _UNSTORABLE.search(text) for text in values)


def dtype_of(leaf: Space) -> Any:
    return object if is_text(leaf) else leaf.dtype


def _objection(space: Any) -> str | None:
    if isinstance(space, spaces.Dict) and not all(isinstance(key, str) for key in space.spaces):
        return "its keys are not all strings"
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return None if space.spaces else "it is empty"
    if isinstance(space, spaces.Text):
        odd = not are_storable_strings(space.character_set)
        return "its charset holds a NUL or a surrogate" if odd else None
    if not isinstance(space, ARRAY_SPACES):
        return f"the format has no place for a {type(space).__name__}; see register_space"
    if 0 in (space.shape or ()):
        return "it is empty"
    return f"Parquet has no {space.dtype}" if np.dtype(space.dtype).itemsize > 8 else None


def space_to_json(space: Space) -> dict[str, Any]:
    return SpaceTree(space, "space").fold(_part_to_json)


def _part_to_json(part: Part, children: dict[Any, dict[str, Any]]) -> dict[str, Any]:
    space = part.space
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": children}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": list(children.values())}
    if isinstance(space, spaces.Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "Text", "charset": space.characters, **lengths}
    common = {"dtype": space.dtype.name, "shape": list(space.shape)}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **common, "low": _bound(space.low), "high": _bound(space.high)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", **common, "n": np.asarray(space.n).tolist()}
    discrete = isinstance(space, spaces.Discrete)
    counts = {"n": (space.n if discrete else space.nvec).tolist(), "start": space.start.tolist()}
    return {"type": "Discrete" if discrete else "MultiDiscrete", **common, **counts}


def _bound(array: np.ndarray) -> str | list[str]:
    """A Box's bound as text, since JSON has no infinity. If all values are equal, one is kept."""
    values = array.astype(np.uint8) if array.dtype == bool else array
    if (values == values.flat[0]).all():
        return repr(values.flat[0].item())
    return [repr(value) for value in values.ravel().tolist()]


def space_from_json(data: dict[str, Any]) -> Space:
    kind = data["type"]
    if kind == "Dict":
        return spaces.Dict([(key, space_from_json(part)) for key, part in data["spaces"].items()])
    if kind == "Tuple":
        return spaces.Tuple(map(space_from_json, data["spaces"]))
    if kind == "Text":
        return spaces.Text(
            data["max_length"], min_length=data["min_length"], charset=data["charset"]
        )
    dtype, shape = np.dtype(data["dtype"]), tuple(data["shape"])
    if kind == "Box":
        parse = float if dtype.kind == "f" else int
        low, high = (
            np.resize(np.array([*map(parse, np.atleast_1d(data[key]))], dtype), shape)
            for key in ("low", "high")
        )
        return spaces.Box(low, high, shape, dtype.type)
    if kind == "MultiBinary":
        return spaces.MultiBinary(data["n"])
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(data["n"], dtype.type, start=data["start"])
    if kind != "Discrete":
        raise ValueError(f"unknown space {kind!r}")
    space: Any = spaces.Discrete(data["n"], start=data["start"])
    space.dtype = dtype  # older versions of Gymnasium take no such argument
    return space


def field_name(part: Part, key: Any, version: int) -> str:
    """The name under which the child `key` of a Dict or Tuple is stored.

    RLlib sorts the names, so from format 3 on, a Tuple's indices get leading zeros.
    """
    if isinstance(key, str):
        return key
    return f"{key:0{len(str(len(part.children or ()) - 1)) if version >= 3 else 1}d}"


def fields_of(
    tree: SpaceTree, value: Any, version: int, pick: Callable[[Any, Any], Any]
) -> list[Any]:
    """What a stored value holds for each leaf. `pick(value, name)` gives one field."""
    values = {tree.root: value}
    for part in tree:
        for key, child in (part.children or {}).items():
            values[child] = pick(values[part], field_name(part, key, version))
    return [values[leaf] for leaf in tree.leaves]


def by_field(part: Part, children: dict[Any, Any]) -> dict[str, Any]:
    """A `join` for `SpaceTree.nest`, which names the children as the current format does."""
    return {field_name(part, key, 3): child for key, child in children.items()}
