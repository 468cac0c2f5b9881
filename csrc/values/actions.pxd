from shmvec.native.message cimport Writer
from shmvec.native.node cimport Node


cdef class Splitter:
    cdef Node root
    cdef list columns  # the checked batch: per leaf, a C-ordered array or a list of values
    cdef Py_ssize_t next_column

    cdef int load(self, actions, Py_ssize_t count, list envs) except -1
    cdef int put_row(self, Writer writer, Py_ssize_t row) except -1
