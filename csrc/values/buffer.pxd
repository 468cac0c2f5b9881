from shmvec.native.codec cimport Codec
from shmvec.native.memory cimport Memory


cdef class Buffer:
    cdef Codec codec
    cdef Memory memory  # None once closed

    # The writer for Cython code: SharedBuffer.write without the Python call.
    cdef int write_row(self, Py_ssize_t index, value) except -1

    cdef Memory open_memory(self)
    cdef Py_ssize_t checked(self, Py_ssize_t index) except -1
    cdef list checked_all(self, indices)
