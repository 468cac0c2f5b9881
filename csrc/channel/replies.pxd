cimport numpy as cnp
from libc.stdint cimport uint8_t
from libc.string cimport memcpy

from shmvec.native.codec cimport Codec
from shmvec.native.control_block cimport ControlBlock, Mailbox, open_reply
from shmvec.native.message cimport Cell, after, body_of
from shmvec.native.records cimport EnvRecords
from shmvec.native.slots cimport SlotRing


# The reply to a step or a reset, as `decode` gives it.
cdef struct Reply:
    const Mailbox* mailbox  # has the flags, and the reward unless that is a vector
    const Cell* rewards     # the vector reward, the cell of a batched env's Span, or NULL
    const Cell* info        # is followed by the observation's leaves that have no column, if any


cdef class Restart:
    cdef readonly str cause
    cdef readonly bint lost


cdef class Outcome:
    cdef readonly Py_ssize_t row
    cdef readonly int op, kind
    cdef readonly object value
    cdef readonly object reward
    cdef readonly bint terminated, truncated
    cdef readonly dict info
    cdef readonly Restart restart  # or None
    cdef public tuple ending
    cdef readonly dict steps


cdef class ReplyReader:
    cdef ControlBlock block
    cdef EnvRecords table
    cdef Codec codec
    cdef SlotRing ring
    cdef Codec area_codec  # for the area of the rollout that is under way, or None
    cdef char* area
    cdef bint merging
    cdef tuple reward_shape  # None if rewards are scalars
    cdef bint has_reward_cell
    cdef bytearray marks     # for batched envs: each row's Mark, as it was read last
    # By place in the batch that is being read.
    cdef Py_ssize_t* rows     # its row of the table
    cdef Py_ssize_t* targets  # the slot's row that has its observation
    cdef const Cell** infos
    cdef dict packed_backups  # by row and backup slot: the leaves that the slot has no column for

    cdef tuple read_batch(self, list rows, int slot, dict causes)
    cdef Outcome read_one(self, Py_ssize_t row, str cause)
    cdef const uint8_t* read_marks(self, Py_ssize_t row, const Reply* reply) noexcept
    cdef void store_span(self, Py_ssize_t row, const Reply* reply, Py_ssize_t place,
                         cnp.ndarray rewards, cnp.ndarray terminations,
                         cnp.ndarray truncations) noexcept
    cdef bytes keep_packed(self, Py_ssize_t row, const Cell* info)
    cdef read_backup(self, Py_ssize_t row, int backup)


cdef Outcome read_result(EnvRecords table, Py_ssize_t row, str name)
cdef unpacked(Py_ssize_t row, const Cell* cell, str what)


cdef inline Mailbox* mailbox_of(ReplyReader self, Py_ssize_t row) noexcept:
    return self.block.mailbox(self.table.env_at[row])


cdef inline int decode(ReplyReader self, Py_ssize_t row, list keep, Reply* reply) except -1:
    """Finds the parts of a row's reply. They are valid while `keep` lives."""
    cdef Mailbox* mailbox = mailbox_of(self, row)
    cdef const Cell* first = open_reply(self.block, mailbox, keep)
    if not self.has_reward_cell:
        reply[0] = Reply(mailbox, NULL, first)
    else:
        reply[0] = Reply(mailbox, first, after(first))
    return 0


cdef inline void store_numbers(const Reply* reply, Py_ssize_t place, cnp.ndarray rewards,
                               cnp.ndarray terminations, cnp.ndarray truncations) noexcept:
    """Copies a reply's reward and flags into entry `place` of the three arrays."""
    if reply.rewards == NULL:
        (<double*>cnp.PyArray_DATA(rewards))[place] = reply.mailbox.reward
    else:
        memcpy(cnp.PyArray_BYTES(rewards) + place * reply.rewards.size, body_of(reply.rewards),
               reply.rewards.size)
    cnp.PyArray_BYTES(terminations)[place] = reply.mailbox.terminated
    cnp.PyArray_BYTES(truncations)[place] = reply.mailbox.truncated
