"""System calls that Python's os module lacks, in all builds or in some."""
import os

from cpython.pylifecycle cimport Py_AtExit
from libc.errno cimport errno
from libc.stdio cimport fflush


cdef extern from *:
    """
    #include "host.h"
    #ifdef _WIN32
    #include <process.h>
    #define getpid _getpid
    #define create_shm(name) (errno = ENOSYS, -1)
    #else
    static int create_shm(const char *name) {
        int descriptor = shm_open(name, O_CREAT | O_EXCL | O_RDWR, 0600);
        if (descriptor >= 0) shm_unlink(name);
        return descriptor;
    }
    #endif
    #ifdef __linux__
    #include <signal.h>
    #include <sys/prctl.h>
    #include <sys/syscall.h>
    /* By number: a glibc before 2.27 has no wrapper, and nor has a Python built against one. */
    #define create_memfd(name) syscall(SYS_memfd_create, name, 1 /* MFD_CLOEXEC */)
    #define become_subreaper() prctl(PR_SET_CHILD_SUBREAPER, 1)
    #define kill_with_parent() prctl(PR_SET_PDEATHSIG, SIGKILL)
    #else
    #define create_memfd(name) (errno = ENOSYS, -1)
    #define become_subreaper() (-1)
    #define kill_with_parent() (-1)
    #endif
    """
    int getpid()
    void _exit(int code)
    int create_shm(const char* name)
    int create_memfd(const char* name)
    int become_subreaper()
    int kill_with_parent()


cdef int checked(int result) except -1:
    cdef int code = errno
    if result < 0:
        raise OSError(code, os.strerror(code))
    return result


def adopt_orphans():
    """Asks to become the parent of any descendant whose own parent ends. False if refused."""
    return become_subreaper() == 0


def die_with_parent():
    """Asks to be killed when the thread that forked this process ends. False if refused."""
    return kill_with_parent() == 0


def flush_c_streams():
    with nogil:
        fflush(NULL)


# The pid of the process that is to exit with code 1, or 0. A mere flag would also apply to its
# forked children.
cdef long failing = 0


def fail_at_exit():
    """Makes this process exit with code 1 once the interpreter has been finalised."""
    global failing
    if not failing:
        Py_AtExit(exit_if_failing)
    failing = getpid()


cdef void exit_if_failing() noexcept:
    if failing == getpid():
        fflush(NULL)
        _exit(1)


def open_memfd(bytes name):
    """Returns the descriptor of a new, empty file in memory. Linux only.

    `name` is only a label, which shows in /proc.
    """
    return checked(create_memfd(name))


def open_unlinked_shm(bytes name):
    """Creates an empty POSIX shared memory object, unlinks `name`, and returns the descriptor."""
    return checked(create_shm(name))
