"""One env where it lives: building it, and replacing it after a failure."""

import contextlib
import gc
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shmvec.errors import TransportError
from shmvec.native.control_block import Phase
from shmvec.native.worker_loop import EnvHolder, Output
from shmvec.processes.snapshot import SentCopy
from shmvec.system.segment import Segment
from shmvec.worker.monitors import monitor_files_kept
from shmvec.worker.pickling import dumps_reply

EnvFn = Callable[[], Any]
Adapter = Callable[[Any, int], Any]  # from what a factory returned and its index, the env to step


class Host(NamedTuple):
    """What the envs of one worker share."""

    slots: Segment
    output: Output
    owners: dict[int, int]  # the index of each unwrapped env, by its id
    env_fns: Sequence[EnvFn]  # those that it has inherited


@dataclass
class Apply:
    """Runs `function(env, *arguments)`, which `pickled` holds. `name` is for errors."""

    name: str
    pickled: bytes
    is_users: bool  # it gets what the factory returned, and not the adapter around that
    resets: bool = False  # it resets the env, and so has the time limit of a reset

    def run(self, env: Any, made: Any) -> Any:
        function, arguments = pickle.loads(self.pickled)
        return function(made if self.is_users else env, *arguments)

    def __call__(self, hosted: "HostedEnv") -> bytes:
        env = hosted.built()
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

    factory: SentCopy | int | None  # or its index among the inherited; None once it is loaded
    adapter: Adapter
    replays: list[Apply]  # the calls that persist
    again: bool  # the env takes the place of one that has failed
    second: bool  # of the two envs in its row, under reset_ahead


class HostedEnv(EnvHolder):
    def __init__(self, index: int, host: Host) -> None:
        self.index = index
        self.host = host
        self.made: Any = None  # what the factory returned
        self._env_fn: Any = None
        self._innermost: Any = None

    def discard(self, recipe: Recipe) -> None:
        """Has the env built anew when it is next needed."""
        self._recipe = recipe
        phase = self.enter(Phase.BUILDING)
        had_env = recipe.again or self.env is not None
        self.close()  # if it is being replaced because it is broken, it may well complain
        self.let_go()
        if had_env:  # the old env's finalizers could destroy what the new one makes, in OpenGL
            gc.collect()
        self.enter(phase)

    def built(self) -> Any:
        """The env, which is built if need be."""
        if self.env is None:
            phase = self.enter(Phase.BUILDING)
            factory, adapter, replays, again, second = self._recipe
            if isinstance(factory, int):
                self._env_fn = self.host.env_fns[factory]
            elif factory is not None:  # it can be loaded only once
                self._env_fn, self._recipe = factory.load(), self._recipe._replace(factory=None)
            with monitor_files_kept(again, second):
                made = self._env_fn()
            self._check_unshared(innermost := getattr(made, "unwrapped", made))
            with contextlib.ExitStack() as on_error:
                on_error.callback(_close, self.index, made)
                check_is_env(env := adapter(made, self.index))
                for replay in replays:
                    replay.run(env, made)
                on_error.pop_all()
            self.host.owners[id(innermost)] = self.index
            self.made, self._innermost = made, innermost
            self.renderer = _mujoco_renderer(innermost)
            self.env = env  # last, so that Ctrl-C leaves no env that is half set up
            self.enter(phase)
        return self.env

    def _check_unshared(self, innermost: Any) -> None:
        if (other := self.host.owners.get(id(innermost), self.index)) != self.index:
            raise ValueError(
                f"env {other} and env {self.index} are the same {type(innermost).__name__}, and "
                "they share a process. Each factory must make an instance of its own"
            )

    def close(self) -> str | None:
        """Closes the env if nobody has yet. Returns what went wrong, if anything."""
        env, self.env = self.env, None
        return None if env is None else _close(self.index, env)

    def let_go(self) -> None:
        """Of an env that has been closed."""
        if self.env is None:
            self.host.owners.pop(id(self._innermost), None)
            self.made = self.observation = self.renderer = self._innermost = None


def check_is_env(made: Any) -> None:
    if not all(hasattr(made, name) for name in ("observation_space", "reset", "step")):
        raise TypeError(f"the factory returned a {type(made).__name__}, not an env")


def _mujoco_renderer(env: Any) -> Any:
    """Gymnasium's, if the env has one."""
    module = sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering")
    renderer = module and getattr(env, "mujoco_renderer", None)
    return renderer if module and isinstance(renderer, module.MujocoRenderer) else None


def _close(index: int, env: Any) -> str | None:
    try:
        env.close()
    except (Exception, SystemExit):
        return f"env {index} raised in close():\n{traceback.format_exc()}"
    return None
