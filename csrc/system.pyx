"""System calls that Python's os module lacks."""
import os

from libc.errno cimport errno
from posix.fcntl cimport O_CREAT, O_EXCL, O_RDWR
from posix.mman cimport shm_open, shm_unlink


cdef extern from *:
    """
    #ifdef __linux__
    #include <signal.h>
    #include <sys/prctl.h>
    #define become_subreaper() prctl(PR_SET_CHILD_SUBREAPER, 1)
    #define kill_with_parent() prctl(PR_SET_PDEATHSIG, SIGKILL)
    #else
    #define become_subreaper() (errno = ENOSYS, -1)
    #define kill_with_parent() (errno = ENOSYS, -1)
    #endif
    """
    int become_subreaper()
    int kill_with_parent()


cdef int checked(int result) except -1:
    cdef int code = errno
    if result < 0:
        raise OSError(code, os.strerror(code))
    return result


def adopt_orphans():
    """Makes this process the parent of any descendant whose own parent ends. Linux only."""
    checked(become_subreaper())


def die_with_parent():
    """Has the kernel kill this process when the thread that forked it ends. Linux only."""
    checked(kill_with_parent())


def open_unlinked_shm(bytes name):
    """The descriptor of a new, empty POSIX shared memory object whose name is gone again."""
    cdef int descriptor = checked(shm_open(name, O_CREAT | O_EXCL | O_RDWR, 0o600))
    shm_unlink(name)
    return descriptor
