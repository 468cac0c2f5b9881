"""The exceptions that shmvec defines. An env's own exceptions keep their types."""

import contextlib
import multiprocessing
from collections.abc import Iterator

# Ends the message about a result of reset() or step() that has another form than Gymnasium's.
OLD_STYLE = ". For an env with the old Gym's interface, have the factory return shmvec.adapt(env)"


class ShmvecError(Exception):
    """The base of shmvec's own exceptions. An env's own exceptions keep their types."""


class WorkerDiedError(ShmvecError, RuntimeError):
    """A worker process ended while it held envs. It is also a `RuntimeError`."""


class EnvTimeoutError(ShmvecError, multiprocessing.TimeoutError):
    """An env blocked past its timeout, and its worker was killed.

    It is also a `multiprocessing.TimeoutError`, so catch it first around a `step_wait(timeout)`.
    """


class EnvError(ShmvecError, RuntimeError):
    """A `RuntimeError` that stands in for an env's exception which could not be pickled."""


class TransportError(ShmvecError, TypeError):
    """A `TypeError` for a value, such as an info, that cannot be sent between processes."""


class SnapshotError(ShmvecError, RuntimeError):
    """A snapshot cannot be taken or restored, for the reason given. It is also a `RuntimeError`."""


class RemoteTraceback(Exception):
    """The `__cause__` of an env's exception. Its text is the traceback from the worker."""


class StructureError(TypeError, ValueError):
    """A value is not the batch, tuple or dict that its space needs. Catch either base."""


class ResultError(ValueError):
    """An adapter has refused what an env returned. That is a bug, so the env is not restarted."""


class FinalError(Exception):
    """A wrapper of shmvec's raises this in a step that must not be made up for by a restart."""


class ScoringError(ValueError):
    """A trial's success cannot be read, or its video cannot be made. This is always raised."""


class UsageError(Exception):
    """A mistake in the command, or a missing package. Shown without a traceback of shmvec's."""


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def raised_by_env(error: BaseException) -> bool:
    return any(note.startswith("in env") for note in getattr(error, "__notes__", []))


def blame(error: Exception, env: int, *notes: str) -> Exception:
    """Gives `error` its `env_id` and notes, also if its class forbids setting attributes."""
    vars(error)["env_id"] = env
    if notes := tuple(filter(None, notes)):
        vars(error)["__notes__"] = [*getattr(error, "__notes__", []), *notes]
    return error


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports of an optional library, so that an error names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. It comes with the extra shmvec[{extra}]: install shmvec again with "
            f'"[{extra}]" after its folder or wheel, as in pip install ".[{extra}]"',
            name=error.name,
        ) from None
