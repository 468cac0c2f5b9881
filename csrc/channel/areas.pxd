from libc.stdint cimport int64_t

from shmvec.native.memory cimport Memory
from shmvec.native.ownership cimport Claim
from shmvec.native.sparse_file cimport SparseFile


cdef class Area:
    cdef Memory memory
    cdef int64_t offset  # in the file
    cdef unsigned home   # the stamp of the process that has mapped it
    cdef object __weakref__


cdef class AreaPool:
    cdef SparseFile file  # None once closed
    cdef list areas       # weak references
    cdef Area spare       # the last one that was given back, whose pages are still there

    cdef AreaLease lease(self, Py_ssize_t size)


cdef class AreaLease:
    cdef AreaPool pool
    cdef Area area
    cdef Claim claim
