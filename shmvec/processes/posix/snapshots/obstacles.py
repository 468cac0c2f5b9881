"""Finds what a process holds that a fork would leave behind, or share with its copy."""

import contextlib
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import psutil

from shmvec.processes.posix.inheritance.writing import compressed_outputs
from shmvec.processes.posix.snapshots.files import Opened, name_of
from shmvec.processes.threads import ThreadLimits
from shmvec.system.opengl import has_used_opengl
from shmvec.system.resources import mapped_files, thread_names

# The observer is started anew in each copy, and jemalloc does the same for its own thread.
_HARMLESS_THREADS = "shmvec-observer", "jemalloc_bg_thd"
_ADVICE_BY_START = {
    "SDL": ", which pygame has started to draw. Take snapshots of envs that have not rendered",
    "tf_": ", which is JAX's or TensorFlow's. Their actions start it too, so pass NumPy arrays",
}
_THREAD_EXIT = 0.1  # the most seconds for which a thread that has been joined is still listed


def find(descriptors: Mapping[int, Opened], files: list[Any], keeper: int) -> str | None:
    """Names the first obstacle, in words that follow "a fork cannot copy", or returns None.

    `descriptors` and `files` are those that the worker has not inherited. The more telling causes
    come first: an OpenGL context has threads, and a child process has pipes.
    """
    finders = _devices(descriptors), _children(), _connections(descriptors), _threads()
    others = _timers(), _streams(files), _shared_memory(keeper)
    return next((each for finder in (*finders, *others) for each in finder), None)


def _devices(descriptors: Mapping[int, Opened]) -> Iterator[str]:
    if has_used_opengl():
        yield "its OpenGL context"
    for name in map(name_of, descriptors):
        if name.startswith(("/dev/nvidia", "/dev/kfd", "/dev/dri/")):
            yield f"its CUDA or OpenGL context, on {name}"


def _children() -> Iterator[str]:
    with contextlib.suppress(ChildProcessError, psutil.Error):  # the first if there is no child
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        for child in psutil.Process().children():
            if child.status() != psutil.STATUS_ZOMBIE:
                yield f"its child process {child.name()} (pid {child.pid})"


def _connections(descriptors: Mapping[int, Opened]) -> Iterator[str]:
    kinds = {stat.S_IFSOCK: "socket", stat.S_IFIFO: "pipe"}
    for number, opened in descriptors.items():
        if opened.kind in kinds:
            yield f"its {kinds[opened.kind]} (descriptor {number})"
        elif (name := name_of(number)).startswith(("anon_inode:", "/dev/tty", "/dev/video")):
            yield f"its connection to {name} (descriptor {number})"


def _threads() -> Iterator[str]:
    """The pools of OpenBLAS, OpenMP and OpenCV are ended first. Each starts again when needed."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            yield f"its thread {thread.name!r}"
    if not _native_threads():
        return
    if cv2 := sys.modules.get("cv2"):
        count = cv2.getNumThreads()
        cv2.setNumThreads(1)
        cv2.setNumThreads(count)
    ThreadLimits(1).before_fork()
    if (child := os.fork()) == 0:  # OpenBLAS ends its threads for any fork
        os._exit(0)
    with contextlib.suppress(ChildProcessError):  # the env ignores SIGCHLD
        os.waitpid(child, 0)
    deadline = time.monotonic() + _THREAD_EXIT
    while (names := _native_threads()) and time.monotonic() < deadline:
        time.sleep(0.0005)
    for name in names:
        yield f"its native thread {name!r}" + _ADVICE_BY_START.get(name[:3], "")


def _native_threads() -> list[str]:
    return [name for name in thread_names()[1:] if name not in _HARMLESS_THREADS]


def _timers() -> Iterator[str]:
    for timer in signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF:
        if any(signal.getitimer(timer)):
            yield "its running timer, from signal.alarm or setitimer"


def _streams(files: list[Any]) -> Iterator[str]:
    for stream in compressed_outputs(files):
        yield f"its compressed file {getattr(stream, 'name', '')!r}, which can have only one writer"


def _shared_memory(keeper: int) -> Iterator[str]:
    """What the keeper maps too has come from the caller, and is meant for all envs."""
    if own := _writable_and_shared(os.getpid()):
        for name in sorted(name for _, name in own - _writable_and_shared(keeper)):
            yield f"the memory that it shares through {name}"


def _writable_and_shared(pid: int) -> set[tuple[str, str]]:
    """Returns the inode and name of each such mapping, but for ours and for locks."""
    lines = (line.split(None, 5) for line in mapped_files(pid).splitlines() if " rw-s " in line)
    found = {(fields[4], fields[-1]) for fields in lines}
    exempt = "/memfd:shmvec", "/dev/shm/sem."
    return {(inode, name) for inode, name in found if not name.lower().startswith(exempt)}
