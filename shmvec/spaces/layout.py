"""Where each leaf of a space lies in a batch. docs/reference/formats.md describes the result."""

import copy
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from shmvec.spaces.tree import (
    ARRAY_SPACES,
    STAND_IN,
    Part,
    SpaceTree,
    Subspaces,
    in_containers,
    subspaces,
)

ALIGNMENT = 64
SMALLEST_VIEW = 1024  # bytes per env; copying a smaller leaf costs less than pinning a slot


class Kind(IntEnum):
    """How a part of a space is stored."""

    ARRAY = 0
    TUPLE = 1
    DICT = 2
    TEXT = 3
    ONE_OF = 4
    CUSTOM = 5  # stored as its one child, through `encode` and `decode`
    PACKED = 6  # has no column: it travels in the env's mailbox


@dataclass
class LayoutNode:
    """How one part of a space is stored. The space is left out, since its bounds can be huge."""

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
    split: Callable[[Any], Iterable[Any]] | None = None  # splits a batch; None means iterating

    @property
    def row_nbytes(self) -> int:
        return 0 if self.dtype is None else self.dtype.itemsize * math.prod(self.shape)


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
    """Lets a space of your own, and its subclasses, live in shared memory instead of being pickled.

    Args:
        space_type: A subclass of `gymnasium.Space`. Anything else is a `TypeError`.
        storage: `storage(space)` gives a space of fixed size to store it as.
        encode: `encode(space, value)` turns a value into one of the storage space.
        decode: `decode(space, stored)` turns it back.
    """
    if not (isinstance(space_type, type) and issubclass(space_type, Space)):
        raise TypeError(f"space_type must be a subclass of gymnasium.Space, not {space_type!r}")
    _adapters[space_type] = _Adapter(storage, encode, decode)


class BatchLayout:
    """The columns of a batch of `n` values of `space`. Paths in errors start with `name`.

    With `packed`, a leaf that is neither an array nor a registered space gets no column. Its values
    travel in the envs' mailboxes.
    """

    def __init__(self, space: Space, n: int, name: str, *, packed: bool = False) -> None:
        self.n = operator.index(n)
        if self.n < 1:
            raise ValueError(f"n must be at least 1, not {n}")
        self.nbytes = 0
        self.packed_paths: tuple[str, ...] = ()
        tree = SpaceTree(space, name, partial(_split, packed=packed))
        nodes = {part: self._place(part, packed) for part in tree}
        for part, node in nodes.items():
            node.children = {key: nodes[child] for key, child in (part.children or {}).items()}
        self.root, *_ = self.nodes = list(nodes.values())

    def resized(self, n: int, stack: Callable[[list[Any]], Any] | None = None) -> "BatchLayout":
        """Returns this layout for `n` values. A given `stack` replaces that of every node."""
        layout, twins = copy.copy(self), {id(node): replace(node) for node in self.nodes}
        layout.n, layout.nbytes = n, 0
        layout.root, *_ = layout.nodes = list(twins.values())
        for node in layout.nodes:
            node.children = {key: twins[id(child)] for key, child in node.children.items()}
            node.stack = stack or node.stack
            if node.dtype is not None:
                node.offset = layout.nbytes
                layout.nbytes += round_up(n * node.row_nbytes, ALIGNMENT)
        return layout

    def _place(self, part: Part, packed: bool) -> LayoutNode:
        space, path, kind = part.space, part.path, _kind(part, packed)
        if kind == Kind.ARRAY:
            node = self._column(kind, path, space.dtype, space.shape)
            node.scalar = isinstance(space, spaces.Discrete)
        elif kind == Kind.TEXT:
            node = self._column(kind, path, np.uint32, (space.max_length,))
            node.characters = frozenset(space.character_set)
        elif kind == Kind.ONE_OF:
            node = self._column(kind, path, np.int64, ())
        else:
            node = LayoutNode(kind, path)
        if adapter := adapter_of(space):
            node.encode, node.decode = (
                partial(adapter.encode, space),
                partial(adapter.decode, space),
            )
        if kind == Kind.PACKED:
            node.offset = len(self.packed_paths)
            self.packed_paths += (path,)
        if kind in (Kind.CUSTOM, Kind.PACKED):  # the user may have told Gymnasium how to batch it
            if _is_customised(concatenate, space):
                node.stack = partial(_concatenate, space)
            if _is_customised(batch_space, space):
                node.split = partial(iterate, batch_space(space, self.n))
        return node

    def _column(self, kind: Kind, path: str, dtype: Any, shape: Any) -> LayoutNode:
        node = LayoutNode(kind, path, {}, np.dtype(dtype), tuple(map(int, shape)), self.nbytes)
        self.nbytes += round_up(self.n * node.row_nbytes, ALIGNMENT)
        return node


def action_layout(space: Space, n: int, keyless: bool = False) -> BatchLayout:
    """Returns the layout of a batch of actions.

    A Dict takes the key order of the batched space, since that is what Gymnasium gives its envs.
    With `keyless`, the outermost Dict keeps its own order.
    """
    layout = BatchLayout(space, n, "actions", packed=True)
    batched = {part.path: part for part in SpaceTree(batch_space(space, 1), "actions")}
    for node in layout.nodes[keyless:]:
        if node.kind == Kind.DICT and node.path in batched:
            order = batched[node.path].children or ()
            if node.children.keys() == set(order):
                node.children = {key: node.children[key] for key in order}
    return layout


def adapter_of(space: Space) -> _Adapter | None:
    return next((_adapters[cls] for cls in type(space).__mro__ if cls in _adapters), None)


def _kind(part: Part, packed: bool) -> Kind:
    space = part.space
    if not isinstance(space, Space):
        raise TypeError(
            f"the space of {part.path} is a {type(space).__name__}, not a Gymnasium space"
        )
    if adapter_of(space):
        return Kind.CUSTOM
    if isinstance(space, ARRAY_SPACES):
        return Kind.ARRAY
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return Kind.DICT if isinstance(space, spaces.Dict) else Kind.TUPLE
    if packed and STAND_IN not in part.keys:  # a registered space's storage always has columns
        return Kind.PACKED
    if isinstance(space, spaces.Text | spaces.OneOf):
        return Kind.TEXT if isinstance(space, spaces.Text) else Kind.ONE_OF
    raise TypeError(
        f"the space of {part.path} is a {type(space).__name__}, which has no fixed size; "
        "shmvec.register_space can give it one"
    )


def _split(part: Part, packed: bool) -> Subspaces | None:
    if adapter := adapter_of(part.space):
        return [(STAND_IN, adapter.storage(part.space))]
    return subspaces(part.space) if _kind(part, packed) == Kind.ONE_OF else in_containers(part)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _is_customised(function: Any, space: Space) -> bool:
    return function.dispatch(type(space)) is not function.dispatch(Space)


def _concatenate(space: Space, rows: list[Any]) -> Any:
    out: Any = create_empty_array(space, len(rows))
    return concatenate(space, rows, out)
