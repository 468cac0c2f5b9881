"""A storable space as a flat list of leaves, and as JSON."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from shmvec.spaces.layout import ARRAY_SPACES, check_limits, parts_of

Leaves = list[np.ndarray]  # one array for each leaf; Text is an array of objects


class Tree:
    def __init__(self, space: Space, name: str) -> None:
        self.space = space
        self.leaves: list[Any] = []
        self.paths: list[str] = []
        self._keys: list[tuple[Any, ...]] = []
        self._add(space, name, ())

    def _add(self, space: Any, path: str, keys: tuple[Any, ...]) -> None:
        check_limits(path, len(keys), len(self.leaves))
        if reason := _objection(space):
            raise TypeError(f"{path} cannot be recorded: {reason}")
        if isinstance(space, spaces.Dict | spaces.Tuple):
            for key, part in parts_of(space):
                self._add(part, f"{path}[{key!r}]", (*keys, key))
        else:
            self.leaves.append(space)
            self.paths.append(path)
            self._keys.append(keys)

    def flatten(self, value: Any, pick: Callable[[Any, Any], Any] = lambda v, k: v[k]) -> list[Any]:
        found = []
        for path, keys in zip(self.paths, self._keys, strict=True):
            part = value
            try:
                for key in keys:
                    part = pick(part, key)
            except (LookupError, TypeError):
                raise ValueError(f"{path} is missing") from None
            found.append(part)
        return found

    def nest(
        self, leaves: Sequence[Any], join: Callable[[Any, dict[Any, Any]], Any] | None = None
    ) -> Any:
        """The reverse of `flatten`. `join(space, children)` replaces plain dicts and tuples."""

        def build(space: Any, rest: Iterator[Any]) -> Any:
            if not isinstance(space, spaces.Dict | spaces.Tuple):
                return next(rest)
            children = {key: build(part, rest) for key, part in parts_of(space)}
            if join is not None:
                return join(space, children)
            return children if isinstance(space, spaces.Dict) else tuple(children.values())

        return build(self.space, iter(leaves))


def is_text(leaf: Space) -> bool:
    return isinstance(leaf, spaces.Text)


def _objection(space: Any) -> str | None:
    if isinstance(space, spaces.Dict) and not all(isinstance(key, str) for key in space.spaces):
        return "its keys are not all strings"
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return None if space.spaces else "it is empty"
    if isinstance(space, spaces.Text):
        odd = any(c == "\0" or "\ud800" <= c <= "\udfff" for c in space.character_set)
        return "its charset holds a NUL or a surrogate" if odd else None
    if not isinstance(space, ARRAY_SPACES):
        return f"the format has no place for a {type(space).__name__}"
    if 0 in (space.shape or ()):
        return "it is empty"
    return f"Parquet has no {space.dtype}" if np.dtype(space.dtype).itemsize > 8 else None


def space_to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": {key: space_to_json(s) for key, s in parts_of(space)}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(part) for part in space.spaces]}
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
    """As text, since JSON has no infinity; and only once if all are equal."""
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
