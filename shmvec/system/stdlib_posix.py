"""Starts a process without multiprocessing's bookkeeping, on Linux and macOS.

Like stdlib.py, this module uses private names of the standard library.
"""

# mypy: disable-error-code="attr-defined, arg-type"

import contextlib
import multiprocessing.forkserver
import multiprocessing.popen_fork
import os
from collections.abc import Callable
from typing import Any

import psutil

# How many free descriptors each start method needs. A forkserver has the same limit on descriptors
# as this process, and needs room both for its own and for those that it is sent.
_DESCRIPTORS_TO_START = {"fork": 2, "spawn": 7, "forkserver": 14}


class _Forked(multiprocessing.popen_fork.Popen):
    """Forks like its base class, but without leaking four descriptors when the fork is refused."""

    def _launch(self, process: Any) -> None:
        self.pid = os.fork()
        if self.pid == 0:
            code = 1
            try:
                code = process._bootstrap(parent_sentinel=os.pipe()[0])
            finally:
                os._exit(code)


class _NameWithEnvironment(str):
    """A process name that, when it is unpickled, gives the child this process's environment.

    A forkserver's child would otherwise have the server's environment. The name carries the
    environment because it is all that the child loads before it sets its path and imports the main
    module.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        code = "(own := __import__('os').environ).clear() or own.update(ours) or name"
        return eval, (code, {"name": str(self), "ours": dict(os.environ)})


def start_unmanaged(method: str, name: str, target: Callable[..., Any], *args: Any) -> Any:
    """Starts a process that multiprocessing will neither reap nor wait for at exit.

    Unlike `Process.start`, it works in a daemonic process. The result has `pid` and `poll()`.
    """
    context: Any = multiprocessing.get_context(method)
    process = context.Process(target=target, args=args, name=name, daemon=False)
    # First check that enough descriptors are free. Running out halfway through the start would leak
    # descriptors, and end a forkserver that others may be using.
    with contextlib.ExitStack() as probes:
        for _ in range(_DESCRIPTORS_TO_START[method]):
            probes.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    if method == "forkserver":
        _forget_foreign_forkserver()
        process.name = _NameWithEnvironment(name)
    return _Forked(process) if method == "fork" else process._Popen(process)


def _forget_foreign_forkserver() -> None:
    """Forgets a forkserver that this process has inherited through a fork.

    That server is not this process's child, so multiprocessing would fail when it asks whether the
    server is running.
    """
    server = multiprocessing.forkserver._forkserver
    if server._forkserver_pid not in (None, *(each.pid for each in psutil.Process().children())):
        os.close(server._forkserver_alive_fd)
        server._forkserver_pid = server._forkserver_alive_fd = server._forkserver_address = None
