"""Ends the programs that envs started and left behind, detached or not.

A worker puts its number in an environment variable whose name is unique to its engine: the marker.
Programs inherit it, so they can be told apart after their parent is gone.
"""

import contextlib
import os
import signal
import time
from collections.abc import Iterable

import psutil

from shmvec._platform import PORTABLE

_GIVE_UP = 0.5  # a process in an uninterruptible system call outlasts SIGKILL


def kill_group(leader: int) -> None:
    """Only safe while `leader` is unreaped or has just been: after that, its id may be reused."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def sweep_worker(marker: str, worker: int, living: Iterable[int]) -> None:
    """For the keeper: ends what one dead worker left, while the `living` workers go on."""
    spared = set(living)
    candidates = psutil.process_iter() if PORTABLE else psutil.Process().children()
    orphans = (process for process in candidates if process.pid not in spared)
    _kill_trees([process for process in orphans if _mark(process, marker) == str(worker)])


def sweep_marked(marker: str) -> None:
    """Ends every process that carries the marker, wherever it now hangs in the process tree."""
    deadline = time.monotonic() + _GIVE_UP
    while marked := [process for process in psutil.process_iter() if _mark(process, marker)]:
        _kill_trees(marked)
        if time.monotonic() > deadline:
            return
        time.sleep(0.005)


def sweep_descendants(marker: str) -> None:
    """For a keeper or guard about to exit. As a subreaper it has no need of the marker."""
    if PORTABLE:
        sweep_marked(marker)
    deadline = time.monotonic() + _GIVE_UP
    with contextlib.suppress(ChildProcessError):  # raised once no child is left
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                _kill_trees(psutil.Process().children())
                time.sleep(0.002)


def _mark(process: psutil.Process, marker: str) -> str | None:
    try:
        return process.environ().get(marker)
    except (psutil.Error, OSError):
        return None


def _kill_trees(roots: list[psutil.Process]) -> None:
    for root in roots:
        with contextlib.suppress(psutil.Error):
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.kill()
