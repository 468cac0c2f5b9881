"""A nameless file that processes share, and that grows by being written at any offset."""
import os

cimport cython
from libc.errno cimport errno
from libc.stdint cimport int64_t

from shmvec.native.host cimport file_size, punch_hole, read_at, resize_file, write_at
from shmvec.native.memory cimport Memory


cdef enum:
    MOST_AT_ONCE = 1 << 30  # macOS refuses more than 2 GiB in one call


@cython.final
cdef class SparseFile:
    """Reads, writes and maps parts of the file that `descriptor` has open.

    No method runs Python code unless it fails, so Ctrl-C cannot cut one short.
    """

    def __init__(self, descriptor):
        self.descriptor = descriptor

    def __reduce__(self):
        return SparseFile, (self.descriptor,)

    cdef int number(self) except? -1:
        return self.descriptor.number

    cdef int write(self, int64_t offset, const char* data, Py_ssize_t size) except -1:
        cdef int number = self.descriptor.number
        cdef Py_ssize_t moved, done = 0
        while done < size:
            moved = min(size - done, MOST_AT_ONCE)
            with nogil:
                moved = write_at(number, data + done, moved, offset + done)
            done += checked(moved)
        return 0

    cdef bytearray read(self, int64_t offset, Py_ssize_t size):
        cdef int number = self.descriptor.number
        cdef bytearray data = bytearray(size)
        cdef Py_ssize_t moved, done = 0
        while done < size:
            moved = min(size - done, MOST_AT_ONCE)
            moved = read_at(number, <char*>data + done, moved, offset + done)
            if checked(moved) == 0:
                raise EOFError("the file is shorter than expected")
            done += moved
        return data

    cdef void free(self, int64_t offset, int64_t size) noexcept:
        """Gives back the memory behind a part of the file, where the system can."""
        punch_hole(self.descriptor.number, offset, size)

    cdef int extend(self, int64_t size) except -1:
        """Makes the file at least `size` bytes long.

        It writes the last byte, because Windows may refuse to resize a file that is mapped.
        """
        if checked(file_size(self.descriptor.number)) < size:
            self.write(size - 1, b"\0", 1)
        return 0

    cdef Memory map(self, int64_t offset, Py_ssize_t size):
        return Memory.map(self.descriptor.number, size, offset)

    cdef int clear(self) except -1:
        return checked(resize_file(self.descriptor.number, 0))


def resize(int number, int64_t size):
    """Sets the length of a file, given the descriptor or handle that shmvec.system.host opened."""
    checked(resize_file(number, size))


cdef Py_ssize_t checked(Py_ssize_t result) except -1:
    cdef int code = errno
    if result < 0:
        raise OSError(code, os.strerror(code))
    return result
