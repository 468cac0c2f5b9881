"""The limits that a host sets on a process, and errors that name the one that was met."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator

import psutil

from shmvec.system.host import host
from shmvec.system.resources import task_limit


def largest_file() -> int:
    """Returns the limit on a file's size, in bytes. To the kernel, a segment is a file too."""
    limit = host.soft_limit("FSIZE")
    return sys.maxsize if limit is None else limit


def free_address_space() -> int:
    """Returns the bytes of address space that are left under this process's limit.

    A mapping takes address space for its whole size, whether or not its pages are in use.
    """
    limit = host.soft_limit("AS")
    return sys.maxsize if limit is None else limit - psutil.Process().memory_info().vms


def limit_on_processes() -> str:
    limit, tasks = _soft("NPROC"), task_limit()
    cgroup = "" if tasks is None else f", and the cgroup's (pids.max) is {tasks}"
    return f"the limit on processes and threads (RLIMIT_NPROC, `ulimit -u`) is {limit}{cgroup}"


def _limit_on_addresses() -> str | None:
    if (limit := _soft("AS")) == "unlimited":
        return None
    return f"the limit on address space (RLIMIT_AS, `ulimit -v`) is {limit} bytes"


def limit_behind(error: BaseException) -> str | None:
    """Describes the limit that `error` reports, if it reports one."""
    code = error.errno if isinstance(error, OSError) else None
    if code == errno.EFBIG:
        return (
            "the limit on file size (RLIMIT_FSIZE, `ulimit -f`), which applies to shared memory "
            f"too, is {_soft('FSIZE')} bytes"
        )
    if code == errno.EMFILE:
        limit = _soft("NOFILE")
        return f"the limit on open file descriptors (RLIMIT_NOFILE, `ulimit -n`) is {limit}"
    if code == errno.ENFILE:
        return "the system's limit on open file descriptors (fs.file-max) is reached"
    if code == errno.ENOMEM:
        return _limit_on_addresses()
    if code == errno.EAGAIN:
        return limit_on_processes()
    # This error comes from the limit on threads, or from a lack of room for the thread's stack.
    if str(error) == "can't start new thread":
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


def _soft(name: str) -> int | str:
    return "unlimited" if (limit := host.soft_limit(name)) is None else limit
