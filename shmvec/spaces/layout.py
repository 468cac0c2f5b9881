"""Where each leaf of a space lies in a batch. docs/buffers.md describes the result."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

ALIGNMENT = 64
MAX_DEPTH = 32
MAX_NODES = 16384

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Kind(IntEnum):
    ARRAY = 0
    TUPLE = 1
    DICT = 2
    TEXT = 3
    ONE_OF = 4
    CUSTOM = 5  # stored as its one child, through `encode` and `decode`
    PACKED = 6  # has no column: it travels in the env's mailbox


@dataclass
class LayoutNode:
    kind: Kind
    path: str
    children: dict[Any, "LayoutNode"] = field(default_factory=dict)
    dtype: np.dtype | None = None  # of the node's own column, if it has one
    shape: tuple[int, ...] = ()  # of one row of that column
    offset: int = 0  # of that column; for PACKED, the node's position among the packed
    scalar: bool = False
    characters: frozenset[str] = frozenset()
    encode: Callable[[Any], Any] | None = None
    decode: Callable[[Any], Any] | None = None
    stack: Callable[[list[Any]], Any] = tuple  # makes a batch of decoded rows
    split: Callable[[Any], Iterable[Any]] | None = None  # the reverse, if plain iteration won't do

    @property
    def row_nbytes(self) -> int:
        return 0 if self.dtype is None else self.dtype.itemsize * math.prod(self.shape)

    def walk(self) -> Iterator["LayoutNode"]:
        yield self
        for child in self.children.values():
            yield from child.walk()


class _Adapter(NamedTuple):
    storage: Callable[[Any], Space]
    encode: Callable[[Any, Any], Any]
    decode: Callable[[Any, Any], Any]


_adapters: dict[type, _Adapter] = {}


def register_space(
    space_type: type[Space],
    *,
    storage: Callable[[Any], Space],
    encode: Callable[[Any, Any], Any],
    decode: Callable[[Any, Any], Any],
) -> None:
    """Lets a space of your own, and its subclasses, live in shared memory.

    `storage(space)` gives a space of fixed size to store it as. `encode(space, value)` turns a
    value into one of that space, and `decode(space, stored)` turns it back.
    """
    if not (isinstance(space_type, type) and issubclass(space_type, Space)):
        raise TypeError(f"space_type must be a subclass of gymnasium.Space, not {space_type!r}")
    _adapters[space_type] = _Adapter(storage, encode, decode)


class BatchLayout:
    """A batch of `n` values of `space`. Paths in errors start with `name`.

    With `packed`, every leaf that is not an array or a registered space is left to the mailboxes.
    """

    def __init__(self, space: Space, n: int, name: str, *, packed: bool = False) -> None:
        self.n = operator.index(n)
        if self.n < 1:
            raise ValueError(f"n must be at least 1, not {n}")
        self.nbytes = 0
        self.packed_paths: tuple[str, ...] = ()
        self._nodes = 0
        self.root = self._place(space, name, 0, packed)

    def _place(self, space: Any, path: str, depth: int, packed: bool) -> LayoutNode:
        self._nodes += 1
        check_limits(path, depth, self._nodes)

        def children() -> dict[Any, LayoutNode]:
            parts = parts_of(space)
            return {k: self._place(part, f"{path}[{k!r}]", depth + 1, packed) for k, part in parts}

        if not isinstance(space, Space):
            raise TypeError(
                f"the space of {path} is a {type(space).__name__}, not a Gymnasium space"
            )
        if adapter := next((_adapters[c] for c in type(space).__mro__ if c in _adapters), None):
            stored = self._place(adapter.storage(space), path, depth + 1, packed=False)
            node = LayoutNode(Kind.CUSTOM, path, {0: stored})
            node.encode = partial(adapter.encode, space)
            node.decode = partial(adapter.decode, space)
            return self._batched_as_in_gymnasium(node, space)
        if isinstance(space, ARRAY_SPACES):
            node = self._column(Kind.ARRAY, path, space.dtype, space.shape)
            node.scalar = isinstance(space, spaces.Discrete)
            return node
        if isinstance(space, spaces.Dict):
            return LayoutNode(Kind.DICT, path, children())
        if isinstance(space, spaces.Tuple):
            return LayoutNode(Kind.TUPLE, path, children())
        if packed:
            node = LayoutNode(Kind.PACKED, path, offset=len(self.packed_paths))
            self.packed_paths += (path,)
            return self._batched_as_in_gymnasium(node, space)
        if isinstance(space, spaces.Text):
            node = self._column(Kind.TEXT, path, np.uint32, (space.max_length,))
            node.characters = frozenset(space.character_set)
            return node
        if isinstance(space, spaces.OneOf):
            node = self._column(Kind.ONE_OF, path, np.int64, ())
            node.children = children()
            return node
        raise TypeError(
            f"the space of {path} is a {type(space).__name__}, which has no fixed size; "
            "shmvec.register_space can give it one"
        )

    def _column(self, kind: Kind, path: str, dtype: Any, shape: Any) -> LayoutNode:
        node = LayoutNode(kind, path, {}, np.dtype(dtype), tuple(map(int, shape)), self.nbytes)
        self.nbytes += round_up(self.n * node.row_nbytes, ALIGNMENT)
        return node

    def _batched_as_in_gymnasium(self, node: LayoutNode, space: Space) -> LayoutNode:
        """Honours what the user has registered with Gymnasium's batching functions."""
        if _is_customised(concatenate, space):
            node.stack = partial(_concatenate, space)
        if _is_customised(batch_space, space):
            node.split = partial(iterate, batch_space(space, self.n))
        return node


def action_layout(space: Space, n: int) -> BatchLayout:
    """Dicts take the key order of the batched space, which is what Gymnasium gives its envs."""

    def reorder(node: LayoutNode, batched: Any) -> None:
        if node.kind == Kind.DICT:
            node.children = {key: node.children[key] for key in batched.spaces}
        if node.kind in (Kind.DICT, Kind.TUPLE):
            for key, child in node.children.items():
                reorder(child, batched[key])

    layout = BatchLayout(space, n, "actions", packed=True)
    reorder(layout.root, batch_space(space, 1))
    return layout


def check_limits(path: str, depth: int, nodes: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"{path} is nested more than {MAX_DEPTH} levels deep")
    if nodes > MAX_NODES:
        raise ValueError(f"the space has more than {MAX_NODES} parts")


def parts_of(space: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and spaces in a Dict, Tuple or OneOf."""
    return space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _is_customised(function: Any, space: Space) -> bool:
    return function.dispatch(type(space)) is not function.dispatch(Space)


def _concatenate(space: Space, rows: list[Any]) -> Any:
    out: Any = create_empty_array(space, len(rows))
    return concatenate(space, rows, out)
