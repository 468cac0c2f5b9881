from libc.stdint cimport int64_t

from shmvec.native.message cimport Cell


cdef class InfoStore:
    cdef Py_ssize_t envs, size
    cdef bytearray data        # the infos end to end, as the workers have packed them
    cdef int64_t[::1] offsets  # by observation: where its info is in `data`; 0 if it is empty

    cdef int put(self, Py_ssize_t place, const Cell* info) except -1
    cdef const Cell* get(self, Py_ssize_t place) noexcept
