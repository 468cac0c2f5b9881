"""System calls that Python's os module lacks, in all builds or in some."""
import os
import signal

from cpython.pylifecycle cimport Py_AtExit
from libc.errno cimport errno
from libc.stdio cimport fflush


cdef extern from *:
    """
    #include "compiler.h"
    #include "host.h"
    #ifdef _WIN32
    #include <process.h>
    #define getpid _getpid
    #define create_shm(name) (errno = ENOSYS, -1)
    typedef int action_t;
    #define swap_action(number, action, previous) (-1)
    #else
    #include <signal.h>
    typedef struct sigaction action_t;
    #define swap_action sigaction
    static int create_shm(const char *name) {
        int descriptor = shm_open(name, O_CREAT | O_EXCL | O_RDWR, 0600);
        if (descriptor >= 0) shm_unlink(name);
        return descriptor;
    }
    #endif
    #ifdef __linux__
    #include <sys/prctl.h>
    #include <sys/syscall.h>
    /* By number: a glibc before 2.27 has no wrapper, and nor has a Python built against one. */
    #define create_memfd(name) syscall(SYS_memfd_create, name, 1 /* MFD_CLOEXEC */)
    #define become_subreaper() prctl(PR_SET_CHILD_SUBREAPER, 1)
    #define kill_with_parent() prctl(PR_SET_PDEATHSIG, SIGKILL)
    #include <sys/wait.h>
    /* The process in between borrows this one's memory, so only one set of page tables is copied.
     * To that memory, its fork() looks like one of this process's own. POSIX promises nothing of
     * the kind, but on Linux vfork is only a clone that shares memory and suspends its caller. */
    static NEVER_INLINE int fork_grandchild(void) {
        pid_t between = vfork();
        if (between == 0) {
            pid_t parent = (pid_t)syscall(SYS_getpid);
            if (fork()) _exit(0);
            while (getppid() == parent) usleep(50);
            return 1;
        }
        if (between > 0) waitpid(between, NULL, 0);
        return 0;
    }
    #else
    #define create_memfd(name) (errno = ENOSYS, -1)
    #define become_subreaper() (-1)
    #define kill_with_parent() (-1)
    #define fork_grandchild() 0
    #endif
    #ifdef _WIN32
    #define PyOS_BeforeFork()
    #define PyOS_AfterFork_Parent()
    #define PyOS_AfterFork_Child()
    #endif
    """
    ctypedef struct action_t:
        pass
    int swap_action(int number, const action_t* action, action_t* previous)
    int getpid()
    void _exit(int code)
    int create_shm(const char* name)
    int create_memfd(const char* name)
    int become_subreaper()
    int kill_with_parent()
    bint fork_grandchild()
    void PyOS_BeforeFork()
    void PyOS_AfterFork_Parent()
    void PyOS_AfterFork_Child()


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


def fork_orphan():
    """Forks a process that a subreaper adopts. Returns True in that process, once it is adopted.

    Linux only. Block all signals first. This process does not learn whether the fork has succeeded.
    """
    PyOS_BeforeFork()
    if fork_grandchild():
        PyOS_AfterFork_Child()
        return True
    PyOS_AfterFork_Parent()
    return False


def replace_python_handler(int number, handler):
    """As `signal.signal`, for a signal that has a handler in Python already.

    What the system does on the signal stays as it is, in case a library has changed that in C.
    """
    cdef action_t action
    cdef bint is_saved = swap_action(number, NULL, &action) == 0
    try:
        signal.signal(number, handler)
    finally:
        if is_saved:
            swap_action(number, &action, NULL)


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
