"""Ends the programs that envs started and left behind, detached or not.

A worker puts its number in an environment variable whose name is unique to its engine: the marker.
Programs inherit it, so they can be told apart after their parent is gone. Others can only see the
variable after an exec, so for a helper that is merely forked, it also names a mapping.
"""

import contextlib
import os
import re
import signal
import time
from collections.abc import Iterable, Sequence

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
        _mappings.append(Segment(open_memfd(f"{marker}={worker};".encode())).map(1))


def kill_group(leader: int, number: int = signal.SIGKILL) -> bool:
    """Returns whether the group has members. Once it has none, its id may soon be reused."""
    try:
        os.killpg(leader, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def sweep_worker(marker: str, worker: int, living: Iterable[int], adopting: bool) -> None:
    """For the keeper: ends what one dead worker left, while the `living` workers go on."""
    spared = set(living)
    candidates = psutil.Process().children() if adopting else psutil.process_iter()
    orphans = (process for process in candidates if process.pid not in spared)
    _kill_trees([process for process in orphans if _mark(process, marker) == str(worker)])


def sweep_marked(marker: str) -> None:
    """Ends every process that carries the marker, wherever it now hangs in the process tree."""
    deadline = time.monotonic() + _GIVE_UP
    while marked := _marked(marker):
        _kill_trees(marked)
        if time.monotonic() > deadline:
            return
        time.sleep(0.005)


def sweep_descendants(marker: str, groups: Sequence[int], adopting: bool) -> None:
    """For a keeper or guard about to exit. `groups` are those that its workers led.

    Programs get SIGTERM and a moment to tidy up. One that is `adopting` orphans needs no marker.
    """
    strays = psutil.Process().children() if adopting else _marked(marker)
    groups = [leader for leader in groups if kill_group(leader, 0)]
    _kill_trees(strays, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE
    while any(is_running(stray.pid) for stray in strays) and time.monotonic() < deadline:
        time.sleep(0.002)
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
    except (psutil.Error, OSError):
        return None


def _kill_trees(roots: list[psutil.Process], number: int = signal.SIGKILL) -> None:
    for root in roots:
        with contextlib.suppress(psutil.Error):
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
