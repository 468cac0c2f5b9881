cimport numpy as cnp

from shmvec.native.node cimport CodecNode


cdef class Codec:
    cdef CodecNode root
    cdef readonly Py_ssize_t n       # rows in a batch
    cdef readonly Py_ssize_t nbytes  # bytes in a batch
    cdef tuple packed_paths
    cdef Py_ssize_t smallest_view    # leaves with fewer bytes per row are copied, not viewed
    cdef readonly bint stream        # large leaves are written with stores that bypass the caches
    cdef bint viewed                 # a value that is written may be a view of the batch

    # `packed` holds the leaves that have no column in the batch. For one row, it is a list of those
    # leaves in the order of the tree, which `write_row` appends to. For several rows, it has one
    # such list for each row.
    cdef int write_row(self, char* batch, Py_ssize_t row, value, list packed) except -1
    cdef int write_rows(self, char* batch, list rows, values) except -1
    # Writes `count` rows from `first` on, each leaf with one copy. `packed` gets a tuple of rows
    # for each leaf.
    cdef int write_span(self, char* batch, Py_ssize_t first, Py_ssize_t count, values,
                        list packed) except -1
    cdef read_row(self, char* batch, Py_ssize_t row, packed)
    cdef read_rows(self, char* batch, const Py_ssize_t* rows, Py_ssize_t count, list packed)
    # Where the mask `present` is false, a leaf that is no array is None.
    cdef read_batch(self, char* batch, owner, list packed, const char* present=*)
    # Copies `count` rows from a batch of another codec, which is for the same space.
    cdef void copy_rows(self, char* batch, Py_ssize_t row, Codec other, char* source,
                        Py_ssize_t origin, Py_ssize_t count) noexcept


cdef bint may_view(cnp.ndarray array, char* batch, Py_ssize_t nbytes) except -1
