"""How many CPUs and how much memory this process may use, and what the kernel says of processes."""

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNTS = Path("/proc/self/mountinfo")
_FUTEX = {"x86_64": "202", "aarch64": "98"}  # the number of that system call
_FUTEX_PRIVATE = 128  # only threads of the same process can end the wait


def usable_cpus() -> int:
    """Returns how many CPUs the affinity mask and the cgroup's quota allow, rounded up."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            cpus = min(cpus, math.ceil(quota[0] / quota[1]))
    return cpus


def idle_cpus(seconds: float) -> float:
    """Measures for `seconds` how many CPUs' worth of time is idle, within the affinity mask."""
    loads = psutil.cpu_percent(seconds, percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
    if len(allowed) < len(loads) > max(allowed):  # some containers renumber the CPUs
        loads = [loads[cpu] for cpu in allowed]
    return len(allowed) - sum(loads) / 100


def available_memory() -> int:
    """Bytes that can still be allocated without swapping or meeting a cgroup's limit."""
    try:
        available = psutil.virtual_memory().available
    except RuntimeError:  # psutil 7.2.2 can raise this on macOS
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for group in _groups("memory"):
        # memory.high counts as a limit: past it the kernel kills no process, but stalls any that
        # allocates.
        limits = _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        used = _numbers(group, "memory.current", "memory.usage_in_bytes")
        if limits and used and (left := min(limits) - used[0]) < available:
            available = min(available, max(0, left + _reclaimable(group)))
    return available


def task_limit() -> int | None:
    """The most processes and threads that this process's cgroups allow, if they set a limit."""
    return min((n for group in _groups("pids") for n in _numbers(group, "pids.max")), default=None)


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def mapped_files(pid: int) -> str:
    """Returns the kernel's list of a process's mappings, or "" if that list cannot be read."""
    return _text(Path(f"/proc/{pid}/maps"))


def thread_names() -> list[str]:
    """Returns the names of this process's threads, native ones included.

    The list is empty where the kernel does not list threads.
    """
    return [_text(file).strip() for file in Path("/proc/self/task").glob("*/comm")]


def may_wait_for_a_thread(pid: int) -> bool:
    """Whether the process's main thread may be waiting for a lock or a condition.

    The result is False only if the kernel shows that the thread is not.
    """
    waits_in = _text(Path(f"/proc/{pid}/wchan"))
    if waits_in not in ("", "0"):
        return "futex" in waits_in
    return "State:\tR" not in _text(Path(f"/proc/{pid}/status"))


def lock_waits(pid: int) -> list[str] | None:
    """Returns how often each thread of a worker has run, if all wait for each other.

    Two equal results show that none has run in between. The result is None if a thread may wake by
    itself or through another process, and where the kernel does not tell.
    """
    counts = []
    for task in Path(f"/proc/{pid}/task").glob("*"):
        if _text(task / "comm").strip() == "shmvec-observer":
            continue
        call = _text(task / "syscall").split()  # the system call's number, and then its arguments
        if len(call) < 5 or call[0] != _FUTEX.get(platform.machine()):
            return None
        if not int(call[2], 16) & _FUTEX_PRIVATE or int(call[4], 16):  # the last is a time limit
            return None
        counts += re.findall(r"ctxt_switches.*", _text(task / "status"))
    return counts or None


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its visible ancestors, in version 1 or 2."""
    paths: dict[str, PurePosixPath] = {}  # by controller; version 2 has the empty name
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in _text(_MOUNTS).splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            # In a container the mount often shows only a subtree, which starts at `root`.
            root, folder = map(_unescaped, mount.split(" ")[3:5])
            own = paths.get("" if kind == "cgroup2" else controller, PurePosixPath(root))
            inside = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (Path(folder, level) for level in (inside, *inside.parents))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _numbers(group: Path, *files: str) -> list[int]:
    """The numbers in those of the files that exist. "max" and -1 mean no limit and are left out."""
    return [int(word) for file in files for word in _text(group / file).split() if word.isdigit()]


def _reclaimable(group: Path) -> int:
    """Returns how many bytes of the cgroup's memory usage the kernel frees on demand."""
    stat = dict(line.split() for line in _text(group / "memory.stat").splitlines())
    kinds = ("active_file", "inactive_file", "slab_reclaimable")
    return sum(int(stat.get(f"total_{kind}", stat.get(kind, 0))) for kind in kinds)


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, PermissionError, ProcessLookupError):
        return ""
