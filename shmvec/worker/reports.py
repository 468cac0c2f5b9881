"""How an env's exception reaches the caller, with its type and its traceback."""

import contextlib
import pickle
import traceback
from typing import NamedTuple

from shmvec.errors import EnvError, RemoteTraceback, blame
from shmvec.worker.pickling import dumps_reply

_USE_BREAKPOINT = "If you did not quit pdb: a worker only gets the terminal through breakpoint()."


class Report(NamedTuple):
    """An exception in a form that can always be sent to the caller."""

    summary: str
    traceback: str
    pickled: bytes  # empty if the exception cannot be pickled


def report(error: BaseException) -> Report:
    """Turns an exception into a Report. This runs in a worker's process."""
    lines, pickled = traceback.TracebackException.from_exception(error), b""
    with contextlib.suppress(Exception):
        pickled = dumps_reply(error)
    return Report("".join(lines.format_exception_only()).strip(), "".join(lines.format()), pickled)


def for_caller(sent: Report | BaseException, env: int, raised_by_env: bool) -> Exception:
    """Returns the exception that the caller is to raise for the failure of `env`.

    `sent` is a Report from a worker's process, or the original exception if the env is in the
    caller's own process.
    """
    if isinstance(sent, Report):
        error = _rebuilt(sent, env)
        error.__cause__ = RemoteTraceback(f"in env {env}:\n{sent.traceback}")
    elif isinstance(sent, Exception):
        error = sent
    else:
        error = EnvError(f"env {env} was interrupted by {type(sent).__name__}")
    if raised_by_env:  # and not by shmvec, as in its checks on what the env returned
        debugged = error is not sent and type(error).__name__ == "BdbQuit"
        blame(error, env, f"in env {env}", _USE_BREAKPOINT * debugged)
    elif isinstance(error, OSError) and error.strerror:
        error.strerror = f"env {env}: {error.strerror}"
    elif not isinstance(error, EnvError):
        error.args = (f"env {env}: {error}",)
    return error


def _rebuilt(sent: Report, env: int) -> Exception:
    with contextlib.suppress(Exception):
        error, message = pickle.loads(sent.pickled), sent.summary.partition(": ")[2]
        # Unpickling calls the exception's class with the finished message. Some classes then format
        # the message a second time, which is undone here.
        if len(error.args) == 1 and str(error) not in sent.summary and message in str(error):
            error.args = (message,) if message else error.args
        if isinstance(error, Exception):
            return error
    return EnvError(f"env {env}: {sent.summary}")
