"""What a front asks of an env, and the form in which the env table keeps it."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from shmvec.native.control_block import Op


class Call(NamedTuple):
    """Runs `function(env, *arguments)` where the env lives."""

    name: str  # of the attribute or method, for errors
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    replay_key: Hashable = None  # a rebuilt env gets the latest call with each key again
    by_value: bool = False  # the user's functions go as they are now, not as a worker knows them


class Reset(NamedTuple):
    seed: Any
    keywords: Mapping[str, Any]  # the others


class Command(NamedTuple):
    op: Op
    argument: Any
    name: str  # of the argument or the result, for errors
    replay_key: Hashable = None


REPEAT = Command(Op.REPEAT, None, "nothing")
