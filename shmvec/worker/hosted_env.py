"""The envs of one worker, and all that happens to them outside the compiled loop."""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gymnasium

from shmvec.errors import EnvError, TransportError
from shmvec.native.codec import Codec
from shmvec.native.control_block import Board
from shmvec.native.slots import SlotRing
from shmvec.native.worker_loop import Autoreset, Stepper
from shmvec.spaces.layout import BatchLayout
from shmvec.worker.config import Channels
from shmvec.worker.lost_episode import Revival, Revived
from shmvec.worker.pickling import ErrorReport, dumps_description, dumps_reply

EnvFn = Callable[[], Any]

# Batches take turns in two slots, so one this large has left the cache before its slot is reused.
_UNCACHEABLE = 8 << 20


class Description(NamedTuple):
    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    metadata: dict[str, Any]
    render_mode: str | None


@dataclass
class Attachment:
    """What a worker needs before it can step, once the caller has seen the spaces."""

    layout: BatchLayout
    stride: int
    slots: int
    autoreset: Autoreset
    eager: bool


class _Unbuilt:
    def __getattr__(self, name: str) -> Any:
        raise EnvError("the env could not be built")


class Host:
    """An errand is (a method of this class, *arguments). The method also gets the env's index."""

    def __init__(
        self, channels: Channels, board: Board, worker: int, env_fns: Sequence[EnvFn] | None
    ) -> None:
        self.envs: dict[int, Any] = {}
        self.stepper = Stepper(board, worker, channels.shares[worker], self, dumps_reply)
        self._channels = channels
        self._env_fns = env_fns
        self._unbuilt = set(channels.shares[worker])
        for index in self._unbuilt:
            self.stepper.seat(index, _Unbuilt(), None)

    def build(
        self, index: int, factory: bytes | None, replays: list[bytes], revival: Revival | None
    ) -> None:
        """`replays` are earlier set_attr calls."""
        self._unbuilt.add(index)
        self.stepper.seat(index, _Unbuilt(), None)
        if index in self.envs:
            with contextlib.suppress(Exception):  # it is being replaced because it is broken
                self.envs.pop(index).close()
        if self._env_fns is not None:
            env = self._env_fns[index]()
        else:
            env = pickle.loads(factory or b"")()
        if not all(hasattr(env, name) for name in ("observation_space", "reset", "step")):
            raise TypeError(f"the factory returned a {type(env).__name__}, not an env")
        self.envs[index] = env
        for function, arguments in map(pickle.loads, replays):
            function(env, *arguments)
        if revival is None:
            self.stepper.seat(index, env, None)
        else:
            revived = Revived(env, revival, partial(self.stepper.unwrap, index, env))
            self.stepper.seat(index, revived, revival.observation)
        self._unbuilt.remove(index)

    def describe(self, index: int) -> bytes:
        env = self.envs[index]
        return dumps_description(
            Description(env.observation_space, env.action_space, env.metadata, env.render_mode)
        )

    def attach(self, index: int, plan: Attachment) -> None:
        ring = SlotRing(self._channels.slots.map(plan.stride * plan.slots), plan.stride)
        codec = Codec(plan.layout, stream=plan.layout.nbytes >= _UNCACHEABLE)
        self.stepper.attach(codec, ring, plan.autoreset, plan.eager)

    def apply(self, index: int, what: str, call: bytes) -> bytes:
        function, arguments = pickle.loads(call)
        result = function(_Unbuilt() if index in self._unbuilt else self.envs[index], *arguments)
        try:
            return dumps_reply(result)
        except Exception as error:
            raise TransportError(f"env {index}: {what} cannot be pickled: {error}") from error

    # The stepper calls these.

    def run(self, index: int, errand: tuple[Any, ...]) -> Any:
        method, *arguments = errand
        return method(self, index, *arguments)

    def report(self, index: int, error: BaseException, raised_by_env: bool) -> ErrorReport:
        if isinstance(error, SystemExit):
            raise error
        return self._report(index, error, raised_by_env)

    def _report(self, index: int, error: BaseException, raised_by_env: bool) -> ErrorReport:
        report = ErrorReport.of(index, error, raised_by_env)
        report.unbuilt = index in self._unbuilt
        return report

    def reported(self, error: BaseException) -> None:
        """The failed command has its reply, and the loop is about to go on."""

    def close_env(self, index: int) -> str | None:
        """Closes the env if nobody has yet. Returns what went wrong, if anything."""
        try:
            if (env := self.envs.pop(index, None)) is not None:
                env.close()
        except (Exception, SystemExit) as error:
            return f"env {index} raised in close():\n{ErrorReport.of(index, error, True).traceback}"
        return None


class LocalHost(Host):
    """Holds the envs that the caller steps itself. Their exceptions keep their frames."""

    def __init__(self, channels: Channels, board: Board, env_fns: Sequence[EnvFn]) -> None:
        super().__init__(channels, board, len(channels.shares) - 1, env_fns)
        self.errors: dict[int, Exception] = {}

    def report(self, index: int, error: BaseException, raised_by_env: bool) -> ErrorReport:
        self.errors.pop(index, None)
        if isinstance(error, Exception):
            self.errors[index] = error
        return self._report(index, error, raised_by_env)

    def reported(self, error: BaseException) -> None:
        if not isinstance(error, Exception):  # Ctrl-C or sys.exit()
            raise error
