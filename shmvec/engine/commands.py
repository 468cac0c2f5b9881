"""The commands that a front can send to an env.

The engine turns each of them into a `Command`, which is the form that the env table takes.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

from shmvec.engine.setup import Setup
from shmvec.native.control_block import Op


class Command(NamedTuple):
    """A command in the form that the env table sends to a worker."""

    op: Op
    argument: Any
    name: str  # what error messages call the argument or the result
    replay_key: Hashable = None
    sets_state: bool = False  # once this call has succeeded, the env is in mid-episode


class Call(NamedTuple):
    """Runs `function(env, *arguments)` in the process that holds the env."""

    name: str  # the name of the attribute or method, for error messages
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    # A call with a key persists: when the env is rebuilt, the latest call with each key runs again.
    replay_key: Hashable = None
    # Whether the user wrote `function`. Such a function is pickled by value, as it is now. It is
    # given the env that the user's factory returned, and not the adapter around that env.
    is_users: bool = False
    resets: bool = False  # the function resets the env, so `reset_timeout` applies
    is_method: bool = False  # it calls a method of the user's choice, which may set something
    sets_state: bool = False  # the function's result is the env's new observation


class Reset(NamedTuple):
    """Calls `env.reset(seed=seed, **keywords)`."""

    seed: Any
    keywords: Mapping[str, Any]  # the arguments of `reset` other than the seed


class Make(NamedTuple):
    """Builds an env with the engine's factory number `factory`.

    The result is the env's Description, pickled.
    """

    factory: int
    new_process: bool = False  # the worker first closes all its envs, and gets a new process
    again: bool = False  # the new env replaces one that has failed
    # The seconds that this factory took before. The time limit for building is derived from them.
    took: float | None = None


class Open(NamedTuple):
    """Readies an env for steps, after `Make`. All envs of an engine must get the same Setup."""

    setup: Setup
    renders: bool = False


Step = partial(Command, Op.STEP, name="the action")  # Step(action) steps one env
REPEAT = Command(Op.REPEAT, None, "nothing")  # the env gives its last observation again
REPEAT_WITH_INFO = Command(Op.REPEAT, True, "a flag")
