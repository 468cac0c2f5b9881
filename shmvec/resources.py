"""How many CPUs and how much memory this process may use, inside a container too."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def usable_cpus() -> int:
    """The smaller of the affinity mask and the cgroup quota, rounded up."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            cpus = min(cpus, math.ceil(quota[0] / quota[1]))
    return cpus


def available_memory() -> int:
    """Bytes that can still be allocated without swapping or meeting a cgroup's limit."""
    available = psutil.virtual_memory().available
    for group in _groups("memory"):
        limit = _numbers(group, "memory.max", "memory.limit_in_bytes")
        used = _numbers(group, "memory.current", "memory.usage_in_bytes")
        if limit and used and limit[0] - used[0] < available:
            available = min(available, max(0, limit[0] - used[0] + _page_cache(group)))
    return available


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 1 or 2."""
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / level for level in (group, *group.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """The numbers in those of the files that exist. "max" and -1 mean no limit and are left out."""
    return [int(word) for file in files for word in _text(group / file).split() if word.isdigit()]


def _page_cache(group: Path) -> int:
    """Usage that the kernel gives back on demand."""
    stat = dict(line.split() for line in _text(group / "memory.stat").splitlines())
    kinds = ("active_file", "inactive_file")
    return sum(int(stat.get(f"total_{kind}", stat.get(kind, 0))) for kind in kinds)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
