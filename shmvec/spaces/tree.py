"""SpaceTree, which lists the parts of a nested space.

Other code does not walk a space itself, but loops over a SpaceTree or folds it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gymnasium import spaces

MAX_DEPTH = 32
MAX_PARTS = 16384
# The key of a subspace that takes its parent's place, as a registered space's storage does. Such a
# subspace has the same path as its parent.
STAND_IN = ...

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

_Folded = TypeVar("_Folded")
Subspaces = Iterable[tuple[Any, Any]]  # keys and spaces


@dataclass(eq=False)
class Part:
    """A node of a SpaceTree: the whole space, or one of the spaces inside it."""

    space: Any
    path: str  # the part's name in errors, such as observation['arm'][0]
    parent: "Part | None" = None
    keys: tuple[Any, ...] = ()  # the keys that lead from the whole space to this part
    children: "dict[Any, Part] | None" = field(default=None, repr=False)  # None for a leaf


def subspaces(space: Any) -> Subspaces:
    """The key and the space of each child of a Dict, Tuple or OneOf."""
    return space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)


def in_containers(part: Part) -> Subspaces | None:
    """SpaceTree's default `split`. It opens Dicts and Tuples, whose structure a batch keeps."""
    return subspaces(part.space) if isinstance(part.space, spaces.Dict | spaces.Tuple) else None


class SpaceTree:
    """The parts of `space`, depth first and parents before their children.

    `split(part)` gives the subspaces of a part, or None for a leaf.
    """

    def __init__(
        self, space: Any, name: str, split: Callable[[Part], Subspaces | None] = in_containers
    ) -> None:
        self.root = Part(space, name)
        self.parts: list[Part] = []
        unvisited = [self.root]
        while unvisited:
            self.parts.append(part := unvisited.pop())
            if len(part.keys) > MAX_DEPTH:
                raise ValueError(f"{part.path} is nested more than {MAX_DEPTH} levels deep")
            if len(self.parts) > MAX_PARTS:
                raise ValueError(f"the space has more than {MAX_PARTS} parts")
            if (inner := split(part)) is not None:
                part.children = {key: _child(part, key, subspace) for key, subspace in inner}
                unvisited += reversed(part.children.values())
        self.leaves = [part for part in self.parts if part.children is None]

    def __iter__(self) -> Iterator[Part]:
        return iter(self.parts)

    def fold(self, visit: Callable[[Part, dict[Any, _Folded]], _Folded]) -> _Folded:
        """Calls `visit(part, results)` on each part, children first, and returns the root's result.

        `results` has what `visit` has returned for the part's children, by key.
        """
        results: dict[Part, _Folded] = {}
        for part in reversed(self.parts):
            children = (part.children or {}).items()
            results[part] = visit(part, {key: results.pop(child) for key, child in children})
        return results[self.root]

    def flatten(self, value: Any, pick: Callable[[Any, Any], Any] = lambda v, k: v[k]) -> list[Any]:
        """What a nested value holds for each leaf."""
        found = []
        for leaf in self.leaves:
            inner = value
            try:
                for key in leaf.keys:
                    inner = pick(inner, key)
            except (LookupError, TypeError):
                raise ValueError(f"{leaf.path} is missing") from None
            found.append(inner)
        return found

    def nest(
        self, leaves: Sequence[Any], join: Callable[[Part, dict[Any, Any]], Any] | None = None
    ) -> Any:
        """Builds a nested value from a value for each leaf: the reverse of `flatten`.

        `join(part, children)` builds each container. By default those are plain dicts and tuples.
        """
        values, joined = dict(zip(self.leaves, leaves, strict=True)), join or contain
        return self.fold(
            lambda part, inner: values[part] if part in values else joined(part, inner)
        )


def contain(part: Part, children: dict[Any, Any]) -> Any:
    """The default `join` of `SpaceTree.nest`: a dict for a Dict, and otherwise a tuple."""
    return children if isinstance(part.space, spaces.Dict) else tuple(children.values())


def _child(parent: Part, key: Any, space: Any) -> Part:
    path = parent.path if key is STAND_IN else f"{parent.path}[{key!r}]"
    return Part(space, path, parent, (*parent.keys, key))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to all that is in a value of nested dicts and tuples."""
    if isinstance(value, dict):
        return {key: map_leaves(function, each) for key, each in value.items()}
    if type(value) is tuple:
        return tuple([map_leaves(function, each) for each in value])
    return function(value)
