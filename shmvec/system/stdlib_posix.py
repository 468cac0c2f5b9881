"""Starts a process without multiprocessing's bookkeeping, and tidies up after a fork.

Like stdlib.py, this module uses private names of the standard library.
"""

# mypy: disable-error-code="attr-defined, arg-type"

import contextlib
import importlib._bootstrap
import multiprocessing.forkserver
import multiprocessing.popen_fork
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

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


def become_main_thread() -> None:
    """After a fork, makes the thread that has forked what a main thread is.

    Threads that it starts are then no daemons, and at exit no pool of the parent's is joined.
    """
    thread = threading.current_thread()
    thread._daemonic, thread.name = False, "MainThread"
    for module, threads in (("thread", "_threads_queues"), ("process", "_threads_wakeups")):
        getattr(sys.modules.get(f"concurrent.futures.{module}"), threads, {}).clear()


def imports_under_way() -> set[str]:
    """Returns the names of the modules that other threads are importing."""
    locks = {name: each() for name, each in importlib._bootstrap._module_locks.copy().items()}
    mine = None, threading.get_ident()
    return {name for name, lock in locks.items() if lock and lock.owner not in mine}


def refuse_import(name: str, message: str) -> object:
    """Makes an import that would wait for a module of `imports_under_way` raise RuntimeError.

    That lasts as long as the result is kept. An ImportError would not do, since code catches that
    to go on without the module.
    """

    def refuse() -> NoReturn:
        raise RuntimeError(message)

    lock = importlib._bootstrap._get_module_lock(name)
    lock.acquire = refuse
    return lock


def own_temporary_folder() -> str | None:
    """Returns the folder for a forkserver's socket, if this process is to remove it at exit.

    A child of multiprocessing may use its parent's folder instead.
    """
    folder = multiprocessing.util.get_temp_dir()
    finalizers = multiprocessing.util._finalizer_registry.copy().values()
    is_own = any(each._pid == os.getpid() and folder in each._args for each in finalizers)
    return folder if is_own else None
