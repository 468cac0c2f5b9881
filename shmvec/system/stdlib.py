"""Every use of the standard library's private names, which may change with any release.

CI runs test_stdlib.py on the oldest and the newest Python. The functions that only serve to start
a worker are covered by the tests that start one.
"""

# mypy: disable-error-code="attr-defined, arg-type"

import atexit
import builtins
import contextlib
import io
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
    """A list that keeps every object that it is compared with.

    `atexit.unregister` compares its argument with each handler, which is the only way to see those
    handlers.
    """

    def __eq__(self, other: object) -> bool:
        self.append(other)
        return False


_inherited_handlers: Any = _Collector()


def can_import_main() -> bool:
    """Whether a new process could import the main module.

    It could not if the script came through standard input or a pipe, or has been deleted since.
    """
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    return getattr(main, "__spec__", None) is not None or file is None or os.path.isfile(file)


@contextlib.contextmanager
def main_module_hidden() -> Iterator[None]:
    """A process that is spawned within this block does not import the main module."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = type(main)("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def preparation_for_spawn(name: str) -> dict[str, Any]:
    """Returns the data that `prepare_as_spawned` needs in the new process.

    Raises multiprocessing's RuntimeError if this process is still importing `__main__`.
    """
    return multiprocessing.spawn.get_preparation_data(name)


def prepare_as_spawned(preparation: dict[str, Any]) -> None:
    """Adopts the caller's path, working directory and arguments, and imports its main module."""
    multiprocessing.current_process()._inheriting = True
    multiprocessing.spawn.prepare(preparation)
    del multiprocessing.current_process()._inheriting


def interpreter_flags() -> list[str]:
    return multiprocessing.util._args_from_interpreter_flags()


def interpreter_itself() -> tuple[str, dict[str, str]]:
    """Returns the interpreter's real executable, and the environment to run it with.

    On Windows, a venv's python.exe is only a launcher, which starts the real one as its child.
    """
    if sys._base_executable == sys.executable:
        return sys.executable, dict(os.environ)
    return sys._base_executable, {**os.environ, "__PYVENV_LAUNCHER__": sys.executable}


def finalizer(owner: object, function: Callable[[], Any], priority: int) -> Any:
    """Calls `function` once: when the result is called, `owner` is collected or the process exits.

    Unlike an atexit handler, `function` also runs in a multiprocessing child, and never in a forked
    copy of this process. At exit, higher priorities go first. The result's `still_active()` tells
    whether the call is yet to come, and its `cancel()` drops the call.

    At exit, Ctrl-C ends only `function`. If it went further, it would skip all other finalizers.
    """

    def call() -> None:
        try:
            function()
        except (KeyboardInterrupt, SystemExit):
            if not multiprocessing.util.is_exiting():
                raise

    return multiprocessing.util.Finalize(owner, call, exitpriority=priority)


def watched_by_finalize() -> list[Any]:
    """Returns a list that keeps alive each object that a `weakref.finalize` is waiting for.

    A TemporaryDirectory is such an object.
    """
    return [each.peek() for each in list(weakref.finalize._registry)]


def log_handlers() -> list[logging.Handler]:
    """Returns all log handlers that exist, whichever logger has them."""
    return [handler for reference in list(logging._handlerList) if (handler := reference())]


def replace_open(function: Callable[..., Any]) -> None:
    """Puts `function` in place of `open`, also where the standard library has bound that name."""
    builtins.open = io.open = function
    if bz2 := sys.modules.get("bz2"):
        bz2._builtin_open = function


def forget_exit_handlers() -> None:
    """Stops a forked process from running the exit handlers that it has inherited.

    The inherited handlers are kept alive, since freeing a client written in C++, such as Ray's, can
    crash. Their arguments cannot be seen from here, so processes/posix/inheritance keeps alive
    those that have finalizers.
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
    """Runs the exit handlers of atexit, weakref and multiprocessing, which `os._exit` skips."""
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
    """Returns multiprocessing's reducer for a connection, a socket or a shared Value, else None."""
    if sys.platform == "win32" and type(value) is multiprocessing.reduction.DupHandle:
        return _reduce_handle
    reducer = multiprocessing.reduction.ForkingPickler._extra_reducers.get(type(value))
    module = getattr(reducer, "__module__", "")
    if module == "multiprocessing.sharedctypes":
        # A ctypes object without `_wrapper` is a plain one, and is not in shared memory.
        return reducer if hasattr(value, "_wrapper") else None
    # The reducers for methods and partials are left out. So are torch's, which would move a tensor
    # to shared memory.
    own = module.startswith("multiprocessing.") and module != "multiprocessing.reduction"
    return reducer if own or isinstance(value, socket.socket) else None


def _reduce_handle(value: Any) -> Any:
    """Reduces the handle of a connection on Windows.

    Pickled in multiprocessing's own way, the handle could be loaded only once.
    """
    from shmvec.system.windows import close

    ticket = duplicate_for_pickle(handle := value.detach())
    close(handle)
    # The result unpickles as the ticket, which has `detach` just as the original value does.
    return operator.itemgetter(0), ([ticket],)


class _Detached:
    """Unpickles as the handle that `ticket` stands for."""

    def __init__(self, ticket: Any) -> None:
        self._ticket = ticket

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("detach"), (self._ticket,)


class _StartingProcess:
    """Stands in for the Popen that multiprocessing asks to pass descriptors to a new process."""

    def __init__(self, stand_in: Callable[[int], Any]) -> None:
        self.DupFd = stand_in

    def duplicate_for_child(self, descriptor: int) -> Any:
        """Returns what a Lock on Windows pickles in place of its handle."""
        return _Detached(self.DupFd(descriptor)) if sys.platform == "win32" else descriptor


@contextlib.contextmanager
def as_if_starting_a_process(stand_in: Callable[[int], Any]) -> Iterator[None]:
    """Makes multiprocessing believe that a process is being started within this block.

    Only then does multiprocessing let a Lock, an Event or a Queue be pickled.

    Each descriptor is pickled as `stand_in(descriptor)`, which must unpickle as a ticket for that
    descriptor (see `duplicate_for_pickle`).
    """
    multiprocessing.context.set_spawning_popen(_StartingProcess(stand_in))
    try:
        yield
    finally:
        multiprocessing.context.set_spawning_popen(None)
