from shmvec.native.control_block cimport Board, Mailbox
from shmvec.native.codec cimport Codec
from shmvec.native.env_table cimport Dispatcher
from shmvec.native.slots cimport SlotRing
from shmvec.native.message cimport Cell


cdef class Collector:
    cdef Dispatcher dispatcher
    cdef Board board
    cdef Codec codec
    cdef SlotRing ring
    cdef Py_ssize_t smallest_view
    cdef Py_ssize_t* envs   # of the rows being collected
    cdef const Cell** infos
    cdef dict spare_loose   # by env: the packed packed leaves of its last good observation

    cpdef tuple batch(self, list envs=*, bint merge=*)
    cdef Mailbox* take(self, Py_ssize_t row, Py_ssize_t env, list keep) except NULL
    cdef unpacked(self, Py_ssize_t row, const Cell* cell, str what)
