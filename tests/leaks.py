"""What a test could leave behind: processes, descriptors and shared memory, on each system."""

import contextlib
import multiprocessing
import os
import stat
import sys
import tempfile
from pathlib import Path

import psutil

from shmvec.native.syscalls import adopt_orphans

OWNER = "SHMVEC_TESTS_PID"


def keep_in_sight(folder):
    """Sees to it that whatever this process starts can be found, however that has detached."""
    if not adopt_orphans():
        os.environ[OWNER] = str(os.getpid())
    if sys.platform == "win32":  # where segments are temporary files
        os.environ["TMP"] = os.environ["TEMP"] = tempfile.tempdir = str(folder)


def resources():
    return processes() | descriptors() | shared_memory()


def processes():
    living = set()
    managed = {child.pid for child in multiprocessing.active_children()}
    for process in started_here():
        with contextlib.suppress(psutil.Error, ChildProcessError):
            if process.status() != psutil.STATUS_ZOMBIE:
                living.add(f"process {process.pid}")
            elif process.pid not in managed:
                os.waitpid(process.pid, os.WNOHANG)
    return living


def started_here():
    found = psutil.Process().children(recursive=True)
    for process in psutil.process_iter() if OWNER in os.environ else ():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(OWNER) == os.environ[OWNER]:
                found.append(process)
    return found


def descriptors():
    if sys.platform == "win32":  # a handle that matters keeps a file or a process alive
        return set()
    found = set()
    for entry in Path("/dev/fd").iterdir():
        with contextlib.suppress(OSError):
            if sys.platform == "linux":
                found.add(os.readlink(entry))
            elif stat.S_ISFIFO((status := os.fstat(int(entry.name))).st_mode):
                found.add(f"pipe:{status.st_ino}")
    # multiprocessing keeps the arenas of its Arrays, pym-*, for reuse.
    kinds = ("pipe:", "socket:", "/memfd:", "/dev/shm/", "anon_inode:[pidfd]")
    return {
        name
        for name in found
        if (name.startswith(kinds) or "(deleted)" in name) and "pym-" not in name
    }


def shared_memory():
    """macOS lists none."""
    if sys.platform != "linux":
        return {path.name for path in Path(tempfile.gettempdir()).glob("shmvec-*")}
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {line for line in maps if "shmvec" in line and "(deleted)" in line} | {
        name for name in os.listdir("/dev/shm") if name.startswith("shmvec")
    }
