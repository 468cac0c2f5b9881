"""Every use of the standard library's private names, which may change with any release.

Each function has a test in test_stdlib.py, which CI runs on the oldest and the newest Python.
"""

# mypy: disable-error-code="attr-defined, arg-type"

import atexit
import contextlib
import logging
import multiprocessing.context
import multiprocessing.forkserver
import multiprocessing.popen_fork
import multiprocessing.reduction
import multiprocessing.util
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import psutil

# A forkserver has the same limit, and needs room for its own and for those that it is sent.
_DESCRIPTORS_TO_START = {"fork": 2, "spawn": 7, "forkserver": 14}


class _Collector(list[object]):
    """Keeps whatever it is compared with, which is the only way to see atexit's handlers."""

    def __eq__(self, other: object) -> bool:
        self.append(other)
        return False


_inherited_handlers: Any = _Collector()


class _Forked(multiprocessing.popen_fork.Popen):
    """The base class leaks four descriptors when the fork is refused."""

    def _launch(self, process: Any) -> None:
        self.pid = os.fork()
        if self.pid == 0:
            code = 1
            try:
                code = process._bootstrap(parent_sentinel=os.pipe()[0])
            finally:
                os._exit(code)


class _NameWithEnvironment(str):
    """A forkserver's child has the server's environment. Unpickling this name gives it ours.

    The name is all that the child loads before it sets its path and imports the main module.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        code = "(own := __import__('os').environ).clear() or own.update(ours) or name"
        return eval, (code, {"name": str(self), "ours": dict(os.environ)})


def can_import_main() -> bool:
    """Not a script that came through standard input or a pipe, or has been deleted since."""
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    return getattr(main, "__spec__", None) is not None or file is None or os.path.isfile(file)


@contextlib.contextmanager
def main_module_hidden() -> Iterator[None]:
    """A process that is spawned meanwhile does not import the main module."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = type(main)("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def start_unmanaged(method: str, name: str, target: Callable[..., Any], *args: Any) -> Any:
    """Starts a process that multiprocessing will neither reap nor wait for at exit.

    Unlike `Process.start`, it works in a daemonic process. The result has `pid` and `poll()`.
    """
    context: Any = multiprocessing.get_context(method)
    process = context.Process(target=target, args=args, name=name, daemon=False)
    # Running out halfway would leak descriptors, and end a forkserver that others may be using.
    with contextlib.ExitStack() as probes:
        for _ in range(_DESCRIPTORS_TO_START[method]):
            probes.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    if method == "forkserver":
        _forget_foreign_forkserver()
        process.name = _NameWithEnvironment(name)
    return _Forked(process) if method == "fork" else process._Popen(process)


def _forget_foreign_forkserver() -> None:
    """A forked process inherits its parent's server, and would fail when it asks if that runs."""
    server = multiprocessing.forkserver._forkserver
    if server._forkserver_pid not in (None, *(each.pid for each in psutil.Process().children())):
        os.close(server._forkserver_alive_fd)
        server._forkserver_pid = server._forkserver_alive_fd = server._forkserver_address = None


def finalizer(owner: object, function: Callable[[], Any], priority: int) -> Any:
    """Calls `function` once: when the result is called, `owner` is collected or the process exits.

    Unlike atexit, this also runs in a multiprocessing child, and never in a forked copy. At exit,
    higher priorities go first. The result's `still_active()` tells whether the call is yet to come.
    """
    return multiprocessing.util.Finalize(owner, function, exitpriority=priority)


def watched_by_finalize() -> list[Any]:
    """Holds each object that a `weakref.finalize` waits for, such as a TemporaryDirectory."""
    return [each.peek() for each in list(weakref.finalize._registry)]


def log_handlers() -> list[logging.Handler]:
    """All that exist, whichever logger has them."""
    return [handler for reference in list(logging._handlerList) if (handler := reference())]


def forget_exit_handlers() -> None:
    """For a forked process: only the handlers that are registered from now on are its own.

    The old handlers are kept alive, since freeing a client in C++, as Ray's, can crash. Their
    arguments cannot be seen from here: shmvec.processes.posix.inheritance keeps those with finalizers.
    """
    atexit.unregister(_inherited_handlers)
    atexit._clear()
    for inherited in list(weakref.finalize._registry):
        inherited.atexit = False
    weakref.finalize._registered_with_atexit = False
    logging._handlerList.clear()
    atexit.register(logging.shutdown)  # for this process's own log handlers


def join_threads() -> None:
    """Ends thread pools and waits for the threads that are not daemons, as at exit."""
    threading._shutdown()


def run_exit_handlers() -> None:
    """Those of atexit, weakref and multiprocessing, for a process that ends in `os._exit`."""
    atexit._run_exitfuncs()
    multiprocessing.util._exit_function()


def shared_memory_descriptor(memory: Any) -> int:
    """The descriptor that a `SharedMemory` keeps open."""
    return int(memory._fd)


def duplicate_for_pickle(descriptor: int) -> Any:
    """A picklable ticket, whose `detach()` gives the receiving process a copy of `descriptor`."""
    return multiprocessing.reduction.DupFd(descriptor)


def reducer_for(value: Any) -> Callable[[Any], Any] | None:
    """How multiprocessing passes a connection, a socket or a shared Value, if `value` is one."""
    reducer = multiprocessing.reduction.ForkingPickler._extra_reducers.get(type(value))
    module = getattr(reducer, "__module__", "")
    if module == "multiprocessing.sharedctypes":
        return reducer if hasattr(value, "_wrapper") else None  # or it is a plain ctypes object
    # Not those of methods and partials, nor torch's, which would move a tensor to shared memory.
    own = module.startswith("multiprocessing.") and module != "multiprocessing.reduction"
    return reducer if own or isinstance(value, socket.socket) else None


class _StartingProcess:
    def __init__(self, stand_in: Callable[[int], Any]) -> None:
        self.DupFd = stand_in

    def duplicate_for_child(self, descriptor: int) -> int:
        return descriptor


@contextlib.contextmanager
def as_if_starting_a_process(stand_in: Callable[[int], Any]) -> Iterator[None]:
    """Only then does multiprocessing let a Lock, an Event or a Queue be pickled.

    `stand_in(descriptor)` is pickled for each descriptor. It must load as a ticket for it.
    """
    multiprocessing.context.set_spawning_popen(_StartingProcess(stand_in))
    try:
        yield
    finally:
        multiprocessing.context.set_spawning_popen(None)
