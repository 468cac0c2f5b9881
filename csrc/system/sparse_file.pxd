from libc.stdint cimport int64_t

from shmvec.native.memory cimport Memory


cdef class SparseFile:
    cdef object descriptor  # kept so that the file stays open while this object is in use

    cdef int number(self) except? -1
    cdef int write(self, int64_t offset, const char* data, Py_ssize_t size) except -1
    cdef bytearray read(self, int64_t offset, Py_ssize_t size)
    cdef void free(self, int64_t offset, int64_t size) noexcept
    cdef int extend(self, int64_t size) except -1
    cdef Memory map(self, int64_t offset, Py_ssize_t size)
    cdef int clear(self) except -1
