"""How an env's exception reaches the caller, with its type and its traceback."""

import contextlib
import pickle
import traceback
from typing import NamedTuple

from shmvec.errors import EnvError, RemoteTraceback, blame
from shmvec.worker.pickling import dumps_reply

_USE_BREAKPOINT = "If you did not quit pdb: a worker only gets the terminal through breakpoint()."


class Report(NamedTuple):
    summary: str
    traceback: str
    pickled: bytes  # empty if the exception cannot be pickled


def report(error: BaseException) -> Report:
    """In a worker's process."""
    lines, pickled = traceback.TracebackException.from_exception(error), b""
    with contextlib.suppress(Exception):
        pickled = dumps_reply(error)
    return Report("".join(lines.format_exception_only()).strip(), "".join(lines.format()), pickled)


def for_caller(sent: Report | BaseException, env: int, raised_by_env: bool) -> Exception:
    """The exception to raise. An env in the caller's own process hands over the original."""
    if isinstance(sent, Report):
        error = _rebuilt(sent, env)
        error.__cause__ = RemoteTraceback(f"in env {env}:\n{sent.traceback}")
    elif isinstance(sent, Exception):
        error = sent
    else:
        error = EnvError(f"env {env} was interrupted by {type(sent).__name__}")
    if raised_by_env:  # rather than by the checks on what it returned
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
        # Unpickling calls the class with its own message, which some format a second time.
        if len(error.args) == 1 and str(error) not in sent.summary and message in str(error):
            error.args = (message,) if message else error.args
        if isinstance(error, Exception):
            return error
    return EnvError(f"env {env}: {sent.summary}")
