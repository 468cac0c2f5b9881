"""What a front asks of an env, and the form in which the env table keeps it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shmvec.native.control_block import Op


class Call(NamedTuple):
    """Runs `function(env, *arguments)` where the env lives."""

    name: str  # of the attribute or method, for errors
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    persist: bool = False  # a rebuilt env gets it again, unless a later one has the same name


class Reset(NamedTuple):
    seed: Any
    keywords: Mapping[str, Any]  # the others


class Command(NamedTuple):
    op: Op
    argument: Any
    name: str  # of the argument or the result, for errors
    replay_key: str | None = None


REPEAT = Command(Op.REPEAT, None, "nothing")
