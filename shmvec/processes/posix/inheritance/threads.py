"""Deals with the threads that a fork leaves behind, and with the locks that they held.

An import under way is the one such lock that can be seen beforehand. For any other, such as those
in JAX or OpenGL, `Hangs` notices a worker that will never go on.
"""

import gc
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from shmvec.processes.starting import safer_start
from shmvec.system.opengl import has_used_opengl
from shmvec.system.resources import lock_waits, mapped_files, may_wait_for_a_thread, thread_names
from shmvec.system.stdlib_posix import become_main_thread, imports_under_way, refuse_import

IMPORT_SECONDS = 10.0  # how long a fork waits for another thread's import
_IDLE_SHARE = 0.05  # a process that uses less of a CPU than this is only polling
# The folders of the Python code through which each library is usually called.
_CALLED_FROM = {
    "CUDA": "torch/cuda|cupy|warp",
    "JAX": "jax|jaxlib",
    "OpenGL": "OpenGL|mujoco|dm_control|pyglet|glfw",
}

# The imports that have outlasted a wait, as when a module trains while it is being imported.
_endless: set[str] = set()
_kept: list[Any] = []


def await_imports() -> None:
    """Gives other threads time to finish their imports, since a worker could never finish them."""
    deadline = time.monotonic() + IMPORT_SECONDS
    while (unfinished := imports_under_way() - _endless) and time.monotonic() < deadline:
        time.sleep(0.005)
    _endless.update(unfinished)


def forget_others() -> None:
    """Runs after a fork. Makes this thread the main one, and a half-imported module an error."""
    become_main_thread()
    for name in imports_under_way():
        message = (
            f"the module {name} cannot be imported in a worker, because another thread was still "
            f"importing it when the workers were forked. Make the envs later. Or {safer_start()}"
        )
        _kept.append(refuse_import(name, message))


def data_of_threads(found: list[Any]) -> list[Any]:
    """Returns the data that each `threading.local` holds, so that it can be kept alive.

    In a forked process, Python frees the data of all other threads. Freeing it can wait forever for
    a thread that is gone, as it does for PyAV's converter.
    """
    locals_ = [each for each in found if issubclass(type(each), threading.local)]
    return [list(each.values()) for each in gc.get_referents(*locals_) if type(each) is dict]


class Hangs:
    """Tells whether a worker is stuck because of the fork. It is made right after the fork.

    Threads are counted only then, since OpenMP and OpenBLAS end their own threads for a fork.
    """

    def __init__(self, method: str) -> None:
        self._left_behind: list[str] = []
        self._remedy = safer_start(method)
        if method == "fork":
            going = {
                "CUDA": "/libcuda.so" in mapped_files(os.getpid()),
                "JAX": any(name.startswith("tf_") for name in thread_names()),
                "OpenGL": has_used_opengl(),
                "other threads": psutil.Process().num_threads() > 1,
            }
            self._left_behind = [name for name, found in going.items() if found]
        self._is_forkserver = method == "forkserver"

    def advice(self, pid: int) -> str:
        """Returns advice for a slow worker, if it may be waiting for a thread that is gone."""
        if self._left_behind and may_wait_for_a_thread(pid):
            going = " and ".join(self._left_behind)
            cause = f"from a process that had {going} going, which can hang them"
        elif self._is_forkserver and may_wait_for_a_thread(pid):
            cause = "after your script was imported, so threads that it starts then can hang them"
        else:
            return ""
        return f"The workers were forked {cause}. As a remedy, {self._remedy}."

    def is_stuck(
        self, pid: int, looks: list[Any], seconds: float, stack: Callable[[], str]
    ) -> bool:
        """Whether the worker has waited for `seconds`, and nothing can end its wait.

        That is so if each of its threads waits, without a time limit, for another of its threads.
        It is also taken to be so if the worker is idle inside a library that the fork has broken.
        `stack()` returns its Python stack. See `KeptProcesses.is_stuck` for `looks`.
        """
        if not (self._left_behind or self._is_forkserver):
            return False
        if looks and time.monotonic() - looks[-1][0] < seconds:
            return False
        try:
            used = sum(psutil.Process(pid).cpu_times()[:2])
        except psutil.Error:
            return False
        looks[:] = *looks[-1:], (time.monotonic(), used, lock_waits(pid))
        if len(looks) == 1:
            return False
        (then, first_used, first_waits), (now, used, waits) = looks
        if waits is not None and waits == first_waits:
            return True
        folders = "|".join(filter(None, map(_CALLED_FROM.get, self._left_behind)))
        is_idle = used - first_used < _IDLE_SHARE * (now - then) and may_wait_for_a_thread(pid)
        return bool(folders and is_idle and re.match(rf'.*\n *File ".*/({folders})/', stack()))
