from libc.stdint cimport int64_t, uint32_t

from shmvec.native.control_block cimport Board, Desk
from shmvec.native.codec cimport Codec
from shmvec.native.slots cimport SlotRing
from shmvec.native.message cimport MessageWriter
from shmvec.native.wait cimport patience_t


cpdef enum Autoreset:
    NEXT_STEP, SAME_STEP, DISABLED


cdef class Stepper:
    cdef Board board
    cdef Py_ssize_t worker
    cdef Desk* desk
    cdef uint32_t* stopping
    cdef object host
    cdef Py_ssize_t first_env
    cdef list seats
    cdef MessageWriter writer
    cdef list keep
    cdef Codec codec
    cdef SlotRing ring
    cdef Autoreset autoreset
    cdef bint eager    # publish each reply at once, not just the last in the queue
    cdef bint in_env   # an exception now would be the env's own
    cdef readonly Py_ssize_t current  # the env whose command is running, or -1
    cdef patience_t patience
    cdef int64_t next_move  # to another CPU, at the earliest

    cdef int drain(self) except -1
