"""Ends the programs that envs have started and left behind, detached or not.

Each engine has a marker, which is a unique name for an environment variable. A worker sets that
variable to its own number. The programs that it starts inherit the variable, so they can be
recognised even after their parent is gone.

Other processes can see the variable only in a program that has called exec. To mark children that
are merely forked, the worker also maps a file whose name has the marker and the number.
"""

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import psutil

from shmvec.native.syscalls import open_memfd
from shmvec.system.resources import is_running, mapped_files
from shmvec.system.segment import Segment

_GRACE = 0.2
_GIVE_UP = 0.5  # a process in an uninterruptible system call outlasts SIGKILL

_mappings: list[object] = []


def mark_this_process(marker: str, worker: int) -> None:
    os.environ[marker] = str(worker)
    with contextlib.suppress(OSError):  # there is no memfd_create
        _mappings[:] = [Segment(open_memfd(f"{marker}={worker};".encode())).map(1)]


def kill_group(leader: int, number: int = signal.SIGKILL) -> bool:
    """Sends the signal `number` to a process group, and returns whether the group has members.

    Once a group has no members, its id may soon be reused.
    """
    try:
        os.killpg(leader, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def sweep_worker(marker: str, worker: int, living: Iterable[int], adopting: bool) -> None:
    """Ends the programs that one dead worker has left. The keeper calls this.

    `living` are the pids of the other workers and of the snapshots, which go on running.
    """
    orphans = []
    for pid in set(psutil.pids()).difference(living):
        with contextlib.suppress(ChildProcessError, psutil.Error):
            if adopting:  # this fails for all but a child, and is far quicker than `children`
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            orphans.append(psutil.Process(pid))
    _kill_trees([process for process in orphans if _mark(process, marker) == str(worker)])


def sweep_marked(marker: str) -> None:
    """Ends every process that carries the marker, wherever it now hangs in the process tree."""
    deadline = time.monotonic() + _GIVE_UP
    while marked := _marked(marker):
        _kill_trees(marked)
        if time.monotonic() > deadline:
            return
        time.sleep(0.005)


def sweep_descendants(
    marker: str, groups: Sequence[int], adopting: bool, pause: Callable[[float], Any] = time.sleep
) -> None:
    """Ends all descendants of a keeper or guard that is about to exit.

    `groups` are the process groups that the workers led. Programs first get SIGTERM, and a moment
    to tidy up, which this process spends in `pause`. If it is `adopting` orphans, the programs that
    are left become its children, so it needs no marker to find them.
    """
    strays = psutil.Process().children() if adopting else _marked(marker)
    groups = [leader for leader in groups if kill_group(leader, 0)]
    _kill_trees(strays, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE
    while any(is_running(stray.pid) for stray in strays) and time.monotonic() < deadline:
        pause(0.002)
    for leader in groups:
        kill_group(leader)
    if not adopting:
        sweep_marked(marker)
    deadline = time.monotonic() + _GIVE_UP
    with contextlib.suppress(ChildProcessError):  # raised once no child is left
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                _kill_trees(psutil.Process().children())
                time.sleep(0.002)


def _marked(marker: str) -> list[psutil.Process]:
    return [process for process in psutil.process_iter() if _mark(process, marker)]


def _mark(process: psutil.Process, marker: str) -> str | None:
    try:
        mapped = re.search(rf"{marker}=(\d+);", mapped_files(process.pid))
        return mapped[1] if mapped else process.environ().get(marker)
    # On macOS, psutil 7.2.2 can raise SystemError for another user's process.
    except (psutil.Error, OSError, SystemError):
        return None


def _kill_trees(roots: list[psutil.Process], number: int = signal.SIGKILL) -> None:
    for root in roots:
        with contextlib.suppress(psutil.Error):
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
