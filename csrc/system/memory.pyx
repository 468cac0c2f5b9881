"""Bytes that stay valid for as long as anything refers to them."""
import os

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.errno cimport errno
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from shmvec.native.host cimport discard_pages, map_file, unmap_file


@cython.final
@cython.no_gc_clear
cdef class Memory:
    """A range of writable bytes: a mapping of a file, or a buffer borrowed from an object.

    There is no close(). The bytes are released when the last reference goes, so no view of them can
    dangle. Unlike `mmap.mmap`, a mapping keeps no descriptor open.
    """

    @staticmethod
    def map(int descriptor, Py_ssize_t size, int64_t offset=0):
        cdef Memory memory = Memory.__new__(Memory)
        cdef void* start = map_file(descriptor, size, offset)
        cdef int code = errno
        if start == NULL:
            raise OSError(code, f"cannot map {size} bytes: {os.strerror(code)}")
        memory.start = <char*>start
        memory.size = size
        return memory

    @staticmethod
    def borrow(exporter):
        cdef Memory memory = Memory.__new__(Memory)
        PyObject_GetBuffer(exporter, &memory.borrowed, PyBUF_WRITABLE | PyBUF_C_CONTIGUOUS)
        if holds_objects(exporter):
            raise TypeError("the memory holds Python objects, which writing would destroy")
        memory.start = <char*>memory.borrowed.buf
        memory.size = memory.borrowed.len
        return memory

    cdef void discard(self) noexcept:
        """Frees the pages of a mapping in every process, where the system can."""
        discard_pages(self.start, self.size)

    def read(self):
        return self.start[:self.size]

    def write(self, bytes data):
        memcpy(self.start, <char*>data, min(len(data), self.size))

    def __dealloc__(self):
        if self.borrowed.buf != NULL:
            PyBuffer_Release(&self.borrowed)
        elif self.start != NULL:
            unmap_file(self.start, self.size)


cdef bint holds_objects(exporter) except -1:
    if hasattr(getattr(exporter, "dtype", None), "hasobject"):
        return exporter.dtype.hasobject
    # In a format, the names of fields stand between colons. They are left out of the search.
    return "O" in "".join(memoryview(exporter).format.split(":")[::2])
