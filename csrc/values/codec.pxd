from shmvec.native.node cimport Node


cdef class Codec:
    cdef Node root
    cdef readonly Py_ssize_t n       # rows in a batch
    cdef readonly Py_ssize_t nbytes  # of a batch
    cdef tuple loose_paths
    cdef bint stream                 # large leaves bypass the caches

    # `loose` holds the leaves that have no column: a list per row, in the order of the tree.
    cdef int write_row(self, char* batch, Py_ssize_t row, value, list loose) except -1
    cdef int write_rows(self, char* batch, list rows, values) except -1
    cdef read_row(self, char* batch, Py_ssize_t row, loose)
    cdef read_rows(self, char* batch, const Py_ssize_t* rows, Py_ssize_t count, list loose)
    cdef read_batch(self, char* batch, owner, Py_ssize_t smallest_view, list loose)
