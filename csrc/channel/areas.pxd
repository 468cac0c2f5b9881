from libc.stdint cimport int64_t

from shmvec.native.memory cimport Memory
from shmvec.native.ownership cimport Claim
from shmvec.native.sparse_file cimport SparseFile


cdef class Area:
    cdef Memory memory
    cdef int64_t offset  # where the area starts in the file
    cdef unsigned home   # the `process_stamp` of the process that mapped the area
    cdef object __weakref__


cdef class AreaPool:
    cdef SparseFile file  # None once closed
    cdef list areas       # weak references to the areas in the file
    cdef Area spare       # the area that was given back last, whose pages are still allocated

    cdef AreaLease lease(self, Py_ssize_t size)


cdef class AreaLease:
    cdef AreaPool pool
    cdef Area area
    cdef Claim claim

    cdef int hand_out(self) except -1
