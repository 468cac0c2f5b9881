"""How objects and exceptions cross between the caller and its workers with their types intact."""

import functools
import io
import pickle
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from shmvec.errors import EnvError, RemoteTraceback
from shmvec.native.control_block import Phase

Dumps = Callable[[Any], bytes]

_USE_BREAKPOINT = "If you did not quit pdb: a worker only gets the terminal through breakpoint()."


def _from_main(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), sys.modules["__main__"])


def _by_name(value: Any) -> Any:
    """A spawned worker has copies of the caller's __main__ classes. This names the originals."""
    if isinstance(value, type) and value.__module__ == "__main__" and "<" not in value.__qualname__:
        return _from_main, (value.__qualname__,)
    return NotImplemented


def _as_constant(value: Any) -> Any:
    """A Box has four arrays as large as an observation, and each mostly holds one number."""
    plain = type(value) is np.ndarray and value.dtype.kind in "biuf" and value.flags.c_contiguous
    if plain and value.size > 1024:
        data = value.tobytes()
        if data.startswith(memoryview(data)[value.itemsize :]):
            return np.full, (value.shape, value.flat[0], value.dtype)
    return NotImplemented


class _ReplyPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return _by_name(value)


class _PlainDescriptionPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return _as_constant(value)


class _DescriptionPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        own = _by_name(value) if isinstance(value, type) else _as_constant(value)
        return super().reducer_override(value) if own is NotImplemented else own


def _dumps_with(pickler: Any, value: Any, protocol: int = pickle.HIGHEST_PROTOCOL) -> bytes:
    with io.BytesIO() as file:
        pickler(file, protocol).dump(value)
        return file.getvalue()


def _dumps(first: Callable[[Any, int], bytes], fallback: Any, value: Any) -> bytes:
    try:
        return first(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        return _dumps_with(fallback, value)


# Replies never copy a class: the caller would get a look-alike that fails `isinstance`.
dumps_reply: Dumps = functools.partial(_dumps, pickle.dumps, _ReplyPickler)
# Spaces and metadata may hold lambdas, as MiniGrid's mission space does.
dumps_description: Dumps = functools.partial(
    _dumps, functools.partial(_dumps_with, _PlainDescriptionPickler), _DescriptionPickler
)


def command_dumps(shares_main: bool) -> Dumps:
    """Forked workers have the caller's __main__. Others get what is defined there by value."""
    by_name_first = functools.partial(_dumps, pickle.dumps, cloudpickle.Pickler)
    return by_name_first if shares_main else cloudpickle.dumps


def code_dumps(shares_main: bool) -> Dumps:
    """For the user's functions, which a notebook may define or change after the fork.

    They go by value. The classes that forked workers have inherited go by name, for `isinstance`.
    """
    inherited = {
        id(value): (name, value)  # the value is kept so that its id stays its own
        for name, value in list(vars(sys.modules["__main__"]).items())
        if shares_main and issubclass(type(value), type) and name == value.__qualname__
    }
    return functools.partial(_dumps_with, functools.partial(_CodePickler, inherited))


class _CodePickler(cloudpickle.Pickler):
    def __init__(
        self, inherited: dict[int, tuple[str, type]], file: io.BytesIO, protocol: int
    ) -> None:
        super().__init__(file, protocol)
        self._inherited = inherited

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._inherited and value.__module__ == "__main__":
            return _from_main, (self._inherited[id(value)][0],)
        return super().reducer_override(value)


@dataclass
class ErrorReport:
    """An exception on its way to the caller."""

    env: int
    raised_by_env: bool  # rather than by the checks on what it returned
    summary: str
    traceback: str
    pickled: bytes | None
    unbuilt: bool  # building the env is what failed
    original: Exception | None = None  # with its frames, if the env is in the caller

    @classmethod
    def of(cls, env: int, error: BaseException, raised_by_env: bool, phase: int) -> "ErrorReport":
        lines = traceback.TracebackException.from_exception(error)
        try:
            pickled = dumps_reply(error) if isinstance(error, Exception) else None
        except Exception:
            pickled = None
        summary = "".join(lines.format_exception_only()).strip()
        return cls(
            env, raised_by_env, summary, "".join(lines.format()), pickled, phase == Phase.BUILDING
        )

    @classmethod
    def in_caller(
        cls, env: int, error: BaseException, raised_by_env: bool, phase: int
    ) -> "ErrorReport":
        """Formats nothing, since the traceback module would swallow a Ctrl-C."""
        if not isinstance(error, Exception):  # wherever it struck, the env's state is unknown
            raised_by_env, error = (
                True,
                EnvError(f"env {env} was interrupted by {type(error).__name__}"),
            )
        return cls(env, raised_by_env, "", "", None, phase == Phase.BUILDING, error)

    def exception(self) -> Exception:
        """The one to raise."""
        error = self.original
        if error is None:
            error = self._unpickled()
            if error is None:
                error = EnvError(f"env {self.env}: {self.summary}")
            error.__cause__ = RemoteTraceback(f"in env {self.env}:\n{self.traceback}")
        if self.raised_by_env:
            notes = [*getattr(error, "__notes__", []), f"in env {self.env}"]
            debugged = self.original is None and type(error).__name__ == "BdbQuit"
            vars(error)["__notes__"] = notes + [_USE_BREAKPOINT] * debugged
        elif isinstance(error, OSError) and error.strerror:
            error.strerror = f"env {self.env}: {error.strerror}"
        elif not isinstance(error, EnvError):
            error.args = (f"env {self.env}: {error}",)
        return error

    def _unpickled(self) -> Exception | None:
        try:
            error = pickle.loads(self.pickled or b"")
        except Exception:
            return None
        if not isinstance(error, Exception):
            return None
        # Unpickling calls the class with its own message, which some format a second time.
        if len(error.args) == 1 and str(error) not in self.summary:
            message = self.summary.partition(": ")[2]
            if message and message in str(error):
                error.args = (message,)
        return error
