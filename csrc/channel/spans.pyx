"""What a worker keeps and sends for the rows of a batched env, besides observations and infos.

To the env table such an env is one env, whose episode only a restart can end. The episodes of its
rows are its own business, and a Span follows them with a Mark for each row.

Each of the env's replies starts with a cell that has all rows' rewards, and then their marks.
"""
import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, memset

from shmvec.native.arrays cimport new_view
from shmvec.native.leaf cimport Leaf
from shmvec.native.message cimport NONE, MessageWriter

cnp.import_array()


@cython.final
cdef class Span:
    """The `count` rows from row `first` on. `reward_shape` is None if rewards are scalars."""

    def __init__(self, first, count, reward_shape, resets_next_step, resets_same_step):
        self.first, self.count, self.marks = first, count, bytearray(count)
        self.resets_next_step, self.resets_same_step = resets_next_step, resets_same_step
        self.rewards = (Leaf("rewards", np.float64, (count,)) if reward_shape is None
                        else Leaf("rewards", np.float32, (count, *reward_shape)))
        self.narrow_rewards = Leaf("rewards", np.float32, self.rewards.shape_tuple())
        self.terminations = Leaf("terminations", bool, (count,))
        self.truncations = Leaf("truncations", bool, (count,))

    cdef Py_ssize_t put_step(self, MessageWriter writer, rewards, terminations,
                             truncations) except -1:
        """Notes a step, and adds its cell to the reply. Returns how many episodes it has ended."""
        if not (self.rewards.fits(rewards) or self.narrow_rewards.fits(rewards)):
            rewards = self.rewards.conform(rewards)
        cdef cnp.ndarray first = as_flags(self.terminations, terminations)
        cdef cnp.ndarray second = as_flags(self.truncations, truncations)
        cdef const uint8_t* terminated = <uint8_t*>cnp.PyArray_DATA(first)
        cdef const uint8_t* truncated = <uint8_t*>cnp.PyArray_DATA(second)
        cdef uint8_t* marks = <uint8_t*><char*>self.marks
        # These two let the loop run without a branch, on many rows at once.
        cdef uint8_t due = TERMINATION | TRUNCATION if self.resets_next_step else 0
        cdef uint8_t after_end = START if self.resets_same_step else 0
        cdef uint8_t end, kind
        cdef Py_ssize_t row, count = self.count
        cdef unsigned endings = 0
        for row in range(count):
            end = (terminated[row] != 0) * TERMINATION | (truncated[row] != 0) * TRUNCATION
            kind = START if marks[row] & due else TRANSITION
            marks[row] = end | kind | (after_end if end else 0)
            endings += end != 0
        cdef Leaf leaf = self.rewards
        cell = new_view(leaf.dtype, leaf.ndim, leaf.shape, add_cell(self, writer), None)
        cnp.PyArray_CopyInto(cell, rewards)
        return endings

    cdef int put_lost_step(self, MessageWriter writer) except -1:
        """The same for the step that stands in after a restart, which truncates all rows."""
        memset(<char*>self.marks, TRUNCATION | (START if self.resets_same_step else 0), self.count)
        return self.put_without_rewards(writer)

    cdef int put_without_rewards(self, MessageWriter writer) except -1:
        memset(add_cell(self, writer), 0, self.rewards.nbytes)
        return 0

    cdef int note_reset(self, mask) except -1:
        """`mask` has the rows that were reset, or is None for all."""
        np.frombuffer(self.marks, np.uint8)[... if mask is None else mask] = START
        return 0


cdef char* add_cell(Span self, MessageWriter writer) except NULL:
    """Adds the cell with the present marks. Returns the place for the rewards."""
    cdef char* body = writer.add(NONE, 0, 0, self.rewards.nbytes + self.count)
    memcpy(body + self.rewards.nbytes, <char*>self.marks, self.count)
    return body


cdef cnp.ndarray as_flags(Leaf leaf, values):
    """As for a single env, any number but 0 is true."""
    if not leaf.fits(values):
        values = Leaf(leaf.path, np.float64, leaf.shape_tuple()).conform(values) != 0
    return cnp.PyArray_GETCONTIGUOUS(<cnp.ndarray>values)
