"""System calls that Python's os module lacks, in all builds or in some."""
import os

from cpython.pylifecycle cimport Py_AtExit
from libc.errno cimport errno
from libc.stdint cimport int64_t
from libc.stdio cimport fflush
from posix.fcntl cimport O_CREAT, O_EXCL, O_RDWR
from posix.mman cimport shm_open, shm_unlink
from posix.unistd cimport _exit, getpid, pread


cdef extern from *:
    """
    #ifdef __linux__
    #include <fcntl.h>
    #include <signal.h>
    #include <sys/prctl.h>
    #include <sys/syscall.h>
    /* By number: a glibc before 2.27 has no wrapper, and nor has a Python built against one. */
    #define create_memfd(name) syscall(SYS_memfd_create, name, 1 /* MFD_CLOEXEC */)
    #define punch_hole(file, start, size) fallocate(file, 3 /* and keep the size */, start, size)
    #define become_subreaper() prctl(PR_SET_CHILD_SUBREAPER, 1)
    #define kill_with_parent() prctl(PR_SET_PDEATHSIG, SIGKILL)
    #else
    #define create_memfd(name) (errno = ENOSYS, -1)
    #define punch_hole(file, start, size) (-1)
    #define become_subreaper() (-1)
    #define kill_with_parent() (-1)
    #endif
    """
    int create_memfd(const char* name)
    int punch_hole(int descriptor, int64_t start, int64_t size)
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


def read_at(int descriptor, int64_t start, Py_ssize_t size):
    """Exactly `size` bytes of a file."""
    cdef bytearray data = bytearray(size)
    cdef Py_ssize_t moved, done = 0
    while done < size:
        moved = pread(descriptor, <char*>data + done, min(size - done, 1 << 30), start + done)
        if checked(moved) == 0:
            raise EOFError("the file is shorter than expected")
        done += moved
    return data


def free_pages(int descriptor, int64_t start, int64_t size):
    """Gives back the memory behind a part of a file, where the system can. Returns whether."""
    return punch_hole(descriptor, start, size) == 0


def flush_c_streams():
    with nogil:
        fflush(NULL)


cdef long failing = 0  # the process that is to exit with 1, and not its forked children


def fail_at_exit():
    """Has the process exit with 1 once the interpreter has been finalized."""
    global failing
    if not failing:
        Py_AtExit(exit_if_failing)
    failing = getpid()


cdef void exit_if_failing() noexcept:
    if failing == getpid():
        fflush(NULL)
        _exit(1)


def open_memfd(bytes name):
    """The descriptor of a new, empty file in memory. `name` only shows in /proc. Linux only."""
    return checked(create_memfd(name))


def open_unlinked_shm(bytes name):
    """The descriptor of a new, empty POSIX shared memory object whose name is gone again."""
    cdef int descriptor = checked(shm_open(name, O_CREAT | O_EXCL | O_RDWR, 0o600))
    shm_unlink(name)
    return descriptor
