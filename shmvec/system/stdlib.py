"""Every use of the standard library's private names, which may change with any release.

Each function has a test in test_stdlib.py, which CI runs on the oldest and the newest Python.
"""

# mypy: disable-error-code="attr-defined, arg-type"

import atexit
import contextlib
import logging
import multiprocessing.context
import multiprocessing.reduction
import multiprocessing.spawn
import multiprocessing.util
import operator
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any


class _Collector(list[object]):
    """Keeps whatever it is compared with, which is the only way to see atexit's handlers."""

    def __eq__(self, other: object) -> bool:
        self.append(other)
        return False


_inherited_handlers: Any = _Collector()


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


def preparation_for_spawn(name: str) -> dict[str, Any]:
    """Raises multiprocessing's RuntimeError in a process that is still importing `__main__`."""
    return multiprocessing.spawn.get_preparation_data(name)


def prepare_as_spawned(preparation: dict[str, Any]) -> None:
    """Takes over the other process's path, folder and arguments, and imports its main module."""
    multiprocessing.current_process()._inheriting = True
    multiprocessing.spawn.prepare(preparation)
    del multiprocessing.current_process()._inheriting


def interpreter_flags() -> list[str]:
    return multiprocessing.util._args_from_interpreter_flags()


def interpreter_itself() -> tuple[str, dict[str, str]]:
    """The program to run, and its environment. On Windows, a venv's python.exe only starts it."""
    if sys._base_executable == sys.executable:
        return sys.executable, dict(os.environ)
    return sys._base_executable, {**os.environ, "__PYVENV_LAUNCHER__": sys.executable}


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
    arguments cannot be seen from here: posix/inheritance.py keeps those with finalizers.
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
    if sys.platform != "win32":
        return multiprocessing.reduction.DupFd(descriptor)
    from shmvec.system.windows import Ticket, duplicate

    starting = multiprocessing.context.get_spawning_popen()
    if isinstance(starting, _StartingProcess):
        return starting.DupFd(descriptor)
    if starting is not None:
        return starting.duplicate_for_child(descriptor)
    return Ticket(os.getpid(), duplicate(descriptor))


def reducer_for(value: Any) -> Callable[[Any], Any] | None:
    """How multiprocessing passes a connection, a socket or a shared Value, if `value` is one."""
    if sys.platform == "win32" and type(value) is multiprocessing.reduction.DupHandle:
        return _reduce_handle
    reducer = multiprocessing.reduction.ForkingPickler._extra_reducers.get(type(value))
    module = getattr(reducer, "__module__", "")
    if module == "multiprocessing.sharedctypes":
        return reducer if hasattr(value, "_wrapper") else None  # or it is a plain ctypes object
    # Not those of methods and partials, nor torch's, which would move a tensor to shared memory.
    own = module.startswith("multiprocessing.") and module != "multiprocessing.reduction"
    return reducer if own or isinstance(value, socket.socket) else None


def _reduce_handle(value: Any) -> Any:
    """That of a connection on Windows. It could be loaded only once, as it is."""
    from shmvec.system.windows import close

    ticket = duplicate_for_pickle(handle := value.detach())
    close(handle)
    return operator.itemgetter(0), ([ticket],)  # it loads as the ticket, which has `detach` too


class _Detached:
    """Loads as the handle that a ticket is for."""

    def __init__(self, ticket: Any) -> None:
        self._ticket = ticket

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("detach"), (self._ticket,)


class _StartingProcess:
    def __init__(self, stand_in: Callable[[int], Any]) -> None:
        self.DupFd = stand_in

    def duplicate_for_child(self, descriptor: int) -> Any:
        """On Windows, a Lock pickles the result in place of its handle."""
        return _Detached(self.DupFd(descriptor)) if sys.platform == "win32" else descriptor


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
