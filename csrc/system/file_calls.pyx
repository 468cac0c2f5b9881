"""Lets one process allow or refuse the system calls that another makes on files. Linux only."""
import os

from libc.errno cimport errno
from libc.stdint cimport uint64_t


cdef extern from "file_calls.h":
    ctypedef struct file_call_t:
        uint64_t id
        int thread, kind, flags
        int folders[2]
        uint64_t paths[2]
    int hand_over_file_calls(int socket)
    int receive_file_call(int listener, file_call_t* call)
    void answer_file_call(int listener, uint64_t id, bint goes_on, int error)

# In the header's order.
cdef tuple KINDS = ("open", "truncate", "remove", "rename", "link", "mkdir", "timer")


def hand_over(int socket):
    """From now on, each file call of this process and its descendants waits for an answer.

    The listener, which gets the calls, is sent over the Unix `socket` in an empty message.
    """
    cdef int code
    if hand_over_file_calls(socket) < 0:
        code = errno
        raise OSError(code, os.strerror(code))


cdef class FileCall:
    """A call that waits for `answer`. Make one when `listener` is readable.

    That raises OSError if a signal has ended the call meanwhile.
    """

    cdef file_call_t call
    cdef int listener

    def __init__(self, int listener):
        cdef int code
        self.listener = listener
        if receive_file_call(listener, &self.call) < 0:
            code = errno
            raise OSError(code, os.strerror(code))

    @property
    def thread(self):
        return self.call.thread

    @property
    def kind(self):
        return KINDS[self.call.kind]

    @property
    def flags(self):
        return self.call.flags

    @property
    def starts_at_descriptor(self):
        return self.call.folders[0] >= 0

    def read(self, Py_ssize_t size, bint target=False):
        """Returns up to `size` bytes of what the call has passed as a path, or as a timer."""
        cdef uint64_t address = self.call.paths[1 if target else 0]
        if not address:
            return b""
        memory = os.open(f"/proc/{self.call.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def path(self, bint target=False):
        """Returns the absolute path of the call's file, or of a rename's or a link's `target`."""
        cdef int folder = self.call.folders[1 if target else 0]
        cdef bytes name = self.read(4096, target).partition(b"\0")[0]
        if name.startswith(b"/"):
            return os.fsdecode(name)
        start = os.readlink(f"/proc/{self.call.thread}/{'cwd' if folder < 0 else f'fd/{folder}'}")
        return os.path.join(start, os.fsdecode(name)) if name else start

    def answer(self, error=None):
        """Lets the call go on. With an `error` it ends undone instead, and 0 fakes a success."""
        answer_file_call(self.listener, self.call.id, error is None, error or 0)
