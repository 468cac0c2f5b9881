"""What a front asks of an env, and the form in which the env table keeps it."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

from shmvec.engine.setup import Setup
from shmvec.native.control_block import Op


class Command(NamedTuple):
    op: Op
    argument: Any
    name: str  # of the argument or the result, for errors
    replay_key: Hashable = None


class Call(NamedTuple):
    """Runs `function(env, *arguments)` where the env lives."""

    name: str  # of the attribute or method, for errors
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    replay_key: Hashable = None  # a rebuilt env gets the latest call with each key again
    # The user's function travels as it is now, and gets the env that the user's factory returned.
    is_users: bool = False
    resets: bool = False  # the function resets the env, so `reset_timeout` applies


class Reset(NamedTuple):
    seed: Any
    keywords: Mapping[str, Any]  # the others


class Make(NamedTuple):
    """Builds an env with the engine's factory of that index. Gives its pickled Description."""

    factory: int
    new_process: bool = False  # its worker's process first closes all its envs, and exits
    again: bool = False  # it takes the place of an env that has failed
    took: float | None = None  # the seconds that this factory took before, to limit it by


class Open(NamedTuple):
    """Readies an env that has been made for steps. All envs of an engine get the same Setup."""

    setup: Setup
    renders: bool = False


Step = partial(Command, Op.STEP, name="the action")  # Step(action) steps one env
REPEAT = Command(Op.REPEAT, None, "nothing")  # the env gives its last observation again
