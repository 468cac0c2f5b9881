"""System calls that Python's os module lacks."""
import os
import signal

from cpython.pythread cimport PyThread_start_new_thread
from libc.errno cimport errno
from libc.signal cimport SIGKILL
from posix.fcntl cimport O_CREAT, O_EXCL, O_RDWR
from posix.mman cimport shm_open, shm_unlink
from posix.signal cimport kill
from posix.unistd cimport getpid, getppid, usleep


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


def poll_parent(Py_ssize_t parent):
    """Kills this process soon after `parent` has ended, from a thread that needs no GIL."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # for the new thread
    cdef long thread = PyThread_start_new_thread(watch_parent, <void*>parent)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if thread == -1:
        raise RuntimeError("cannot start a thread")


cdef void watch_parent(void* parent) noexcept nogil:
    while getppid() == <Py_ssize_t>parent:
        usleep(250_000)
    kill(getpid(), SIGKILL)


def open_unlinked_shm(bytes name):
    """The descriptor of a new, empty POSIX shared memory object whose name is gone again."""
    cdef int descriptor = checked(shm_open(name, O_CREAT | O_EXCL | O_RDWR, 0o600))
    shm_unlink(name)
    return descriptor
