"""The limits that a host sets on a process, and errors that name the one that was met."""

import contextlib
import errno
import os
import resource
import sys
from collections.abc import Iterator

import psutil

from shmvec.system.resources import task_limit


def largest_file() -> int:
    """In bytes. To the kernel, a segment of shared memory is a file too."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def free_address_space() -> int:
    """In bytes. A mapping takes its whole size of it, in use or not."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    return limit - psutil.Process().memory_info().vms


def limit_on_processes() -> str:
    limit, tasks = _soft(resource.RLIMIT_NPROC), task_limit()
    cgroup = "" if tasks is None else f", and the cgroup's (pids.max) is {tasks}"
    return f"the limit on processes and threads (RLIMIT_NPROC, `ulimit -u`) is {limit}{cgroup}"


def _limit_on_addresses() -> str | None:
    if (limit := _soft(resource.RLIMIT_AS)) == "unlimited":
        return None
    return f"the limit on address space (RLIMIT_AS, `ulimit -v`) is {limit} bytes"


def limit_behind(error: BaseException) -> str | None:
    """Describes the limit that `error` reports, if it reports one."""
    code = error.errno if isinstance(error, OSError) else None
    if code == errno.EFBIG:
        return (
            "the limit on file size (RLIMIT_FSIZE, `ulimit -f`), which applies to shared memory "
            f"too, is {_soft(resource.RLIMIT_FSIZE)} bytes"
        )
    if code == errno.EMFILE:
        limit = _soft(resource.RLIMIT_NOFILE)
        return f"the limit on open file descriptors (RLIMIT_NOFILE, `ulimit -n`) is {limit}"
    if code == errno.ENFILE:
        return "the system's limit on open file descriptors (fs.file-max) is reached"
    if code == errno.ENOMEM:
        return _limit_on_addresses()
    if code == errno.EAGAIN:
        return limit_on_processes()
    if str(error) == "can't start new thread":  # or there is no room for its stack
        return ", and ".join(filter(None, (limit_on_processes(), _limit_on_addresses())))
    return None


@contextlib.contextmanager
def naming_limits(action: str) -> Iterator[None]:
    """Turns an error that a limit causes into "cannot `action`: the limit on ... is ..."."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if "the limit on" in str(error) or not (limit := limit_behind(error)):
            raise
        code = getattr(error, "errno", errno.EAGAIN)
        raise OSError(code, f"{os.strerror(code)}: cannot {action}: {limit}") from error


def _soft(kind: int) -> int | str:
    limit = resource.getrlimit(kind)[0]
    return "unlimited" if limit == resource.RLIM_INFINITY else limit
