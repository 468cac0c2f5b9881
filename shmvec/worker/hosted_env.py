"""One env in the process that holds it: building it, calling it, and replacing it."""

import contextlib
import copy
import gc
import pickle
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from shmvec.errors import TransportError
from shmvec.native.control_block import ControlBlock, Phase
from shmvec.native.worker_loop import EnvHolder, Output
from shmvec.processes.closing import Forks
from shmvec.processes.pickled import SentCopy
from shmvec.system.segment import Segment
from shmvec.worker.index import running_as
from shmvec.worker.pickling import dumps_reply

EnvFn = Callable[[], Any]


class EnvBuilder(Protocol):
    """A front's way to turn a factory into the env that a worker steps."""

    def make(self, env_fn: EnvFn, since: float) -> Any:
        """Runs the factory. Files that were begun after the time `since` belong to other envs."""

    def adapt(self, made: Any, index: int, /) -> Any:
        """Returns the env to step: what the factory has `made`, or an adapter around that."""


class Host(NamedTuple):
    """What the envs of one worker share."""

    block: ControlBlock
    slots: Segment
    output: Output
    owners: dict[int, int]  # maps the `id` of each unwrapped env to the env's index
    env_fns: Sequence[EnvFn]  # the factories that the worker has inherited from the caller


@dataclass
class Apply:
    """Runs `function(env, *arguments)` in a worker. `pickled` holds the function and arguments.

    `name` is what error messages call the result.
    """

    name: str
    pickled: bytes
    is_users: bool  # the function gets what the factory returned, and not the adapter around it
    resets: bool = False  # the function resets the env, so the time limit of a reset applies

    def run(self, env: Any, made: Any) -> Any:
        function, arguments = pickle.loads(self.pickled)
        return function(made if self.is_users else env, *arguments)

    def __call__(self, hosted: "HostedEnv") -> bytes:
        env = hosted.built()
        hosted.copy_results()
        if self.resets:
            hosted.enter(Phase.RESETTING)
        result = self.run(env, hosted.made)
        try:
            return dumps_reply(result)
        except Exception as error:
            message = f"env {hosted.index}: {self.name} cannot be pickled: {error}"
            raise TransportError(message) from error


class Recipe(NamedTuple):
    """How to build an env."""

    # A pickled factory, or the index of an inherited one. None once the pickled one is loaded.
    factory: SentCopy | int | None
    builder: EnvBuilder
    replays: list[Apply]  # the calls that persist, which are run on the new env
    again: bool  # the env takes the place of one that has failed
    began: float  # when the engine was made, by `time.time()`


class HostedEnv(EnvHolder):
    """A worker's place for one env. It builds the env when needed, and outlives a restart of it."""

    def __init__(self, index: int, host: Host) -> None:
        self.index = index
        self.host = host
        self.made: Any = None  # what the factory returned
        self.forks = Forks()
        self.is_copy = False  # of a snapshot
        self.next_seed: int | None = None  # for the first reset after a restart
        self._env_fn: Any = None
        self._innermost: Any = None
        self._copies: tuple[Any, Any] = None, None

    def discard(self, recipe: Recipe) -> None:
        """Closes the present env, if any. `recipe` builds a new one when it is next needed."""
        self._recipe, self.is_new, self.is_copy = recipe, True, False
        phase = self.enter(Phase.BUILDING)
        had_env = recipe.again or self.env is not None
        self.forks.note_closing()
        self.close()  # a broken env may well raise in `close`, so any complaint is ignored
        self.let_go()
        # The old env is collected now. If its finalizers ran later, they could destroy the OpenGL
        # objects of the new env.
        if had_env:
            gc.collect()
        self.forks.note_new_start()
        self.forks.end_call(False)
        self.enter(phase)

    def built(self) -> Any:
        """Returns the env, after building it if there is none."""
        if self.env is None:
            phase = self.enter(Phase.BUILDING)
            factory, builder, replays, again, began = self._recipe
            if isinstance(factory, int):
                self._env_fn = self.host.env_fns[factory]
            elif factory is not None:  # a SentCopy can be loaded only once
                self._env_fn, self._recipe = factory.load(), self._recipe._replace(factory=None)
            # After a restart, any file may be the predecessor's.
            made = builder.make(self._env_fn, 0 if again else began)
            self._check_unshared(innermost := getattr(made, "unwrapped", made))
            with contextlib.ExitStack() as on_error:
                on_error.callback(_close, self.index, made)
                check_is_env(env := builder.adapt(made, self.index))
                for replay in replays:
                    replay.run(env, made)
                on_error.pop_all()
            self.host.owners[id(innermost)] = self.index
            self.made, self._innermost = made, innermost
            self.env = env  # this is set last, so that Ctrl-C leaves no env half set up
            self.enter(phase)
        return self.env

    def become_copy(self, index: int) -> None:
        self.is_copy = True
        self.index = self.host.owners[id(self._innermost)] = index

    def copy_results(self) -> None:
        """Copies what the env has returned and the worker may read again.

        An env may return its own buffer, which a call such as `render` then overwrites.
        """
        if self.observation is not self._copies[0] or self.info is not self._copies[1]:
            self._copies = self.copied(self.observation), self.copied(self.info)
            self.observation, self.info = self._copies

    def copied(self, value: Any) -> Any:
        """A deep copy. A part that cannot be copied, such as a lock, is left as it is."""
        if isinstance(value, memoryview):
            return np.array(value)
        with contextlib.suppress(Exception):
            return copy.deepcopy(value)
        if isinstance(value, Mapping):
            return {key: self.copied(each) for key, each in value.items()}
        return tuple(map(self.copied, value)) if isinstance(value, tuple | list) else value

    def _check_unshared(self, innermost: Any) -> None:
        if (other := self.host.owners.get(id(innermost), self.index)) != self.index:
            raise ValueError(
                f"env {other} and env {self.index} are the same {type(innermost).__name__}, and "
                "they share a process. Each factory must make an instance of its own"
            )

    def close(self) -> str | None:
        """Closes the env unless it is closed already. Returns what went wrong, if anything."""
        env, self.env = self.env, None
        with running_as(self.index):
            return None if env is None else _close(self.index, env)

    def let_go(self) -> None:
        """Drops the remaining references to the env, if it has been closed."""
        if self.env is None:
            self.host.owners.pop(id(self._innermost), None)
            self.made = self.observation = self.info = self.prepared = self._innermost = None
            self._copies = None, None


def check_is_env(made: Any) -> None:
    if not all(hasattr(made, name) for name in ("observation_space", "reset", "step")):
        raise TypeError(f"the factory returned a {type(made).__name__}, not an env")


def _close(index: int, env: Any) -> str | None:
    try:
        env.close()
    except (Exception, SystemExit):
        return f"env {index} raised in close():\n{traceback.format_exc()}"
    return None
