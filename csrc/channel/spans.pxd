from libc.stdint cimport uint8_t

from shmvec.native.leaf cimport Leaf
from shmvec.native.message cimport MessageWriter


# What is known of one row of a batched env, as the bits of a byte.
cdef enum Mark:
    TERMINATION = 1
    TRUNCATION = 2
    TRANSITION = 4  # its last step was a real one, and no next-step reset
    START = 8       # its observation is the first of an episode


cdef class Span:
    cdef Py_ssize_t first, count
    cdef bint resets_next_step, resets_same_step
    cdef Leaf rewards, terminations, truncations
    cdef Leaf narrow_rewards  # float32, which is widened as it is copied
    cdef bytearray marks  # one for each row

    cdef Py_ssize_t put_step(self, MessageWriter writer, rewards, terminations,
                             truncations) except -1
    cdef int put_lost_step(self, MessageWriter writer) except -1
    cdef int put_without_rewards(self, MessageWriter writer) except -1
    cdef int note_reset(self, mask) except -1


cdef inline void store_mark(const uint8_t* marks, Py_ssize_t count, Mark mark,
                            char* flags) noexcept:
    """Sets each of `flags` to whether its row has `mark`."""
    cdef Py_ssize_t row
    cdef uint8_t bit = mark
    for row in range(count):
        flags[row] = (marks[row] & bit) != 0
