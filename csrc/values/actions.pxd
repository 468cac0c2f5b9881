from shmvec.native.message cimport MessageWriter
from shmvec.native.node cimport CodecNode


cdef class ActionSplitter:
    cdef CodecNode root
    cdef bint keyless
    cdef list sizes    # each batched env's number of rows, or None for single envs
    cdef list firsts   # for batched envs: where each one's rows start in `columns`
    cdef list columns  # the checked batch: per leaf, a C-ordered array or a list of values
    cdef Py_ssize_t next_column

    cdef int load(self, actions, Py_ssize_t count, list envs) except -1
    cdef int put_row(self, MessageWriter writer, Py_ssize_t row) except -1
