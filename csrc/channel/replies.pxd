from shmvec.native.codec cimport Codec
from shmvec.native.control_block cimport ControlBlock, Mailbox
from shmvec.native.message cimport Cell
from shmvec.native.slots cimport SlotRing


cdef class Restart:
    cdef readonly str cause
    cdef readonly bint lost


cdef class Outcome:
    cdef public Py_ssize_t env
    cdef readonly int op, kind
    cdef readonly object value
    cdef readonly object reward
    cdef readonly bint terminated, truncated
    cdef readonly dict info
    cdef readonly Restart restart  # or None
    cdef public tuple ending


cdef class ReplyReader:
    cdef ControlBlock block
    cdef Codec codec
    cdef SlotRing ring
    cdef Codec area_codec  # for the area of the rollout that is under way, or None
    cdef char* area
    cdef bint merging
    cdef tuple reward_shape  # None if rewards are scalars
    cdef Py_ssize_t* envs     # by row of the batch that is being read: its env
    cdef Py_ssize_t* rows     # by row of that batch: the slot's row that has its observation
    cdef const Cell** infos
    cdef dict packed_backups  # by env and backup slot: the leaves that the slot has no column for

    cdef tuple read_batch(self, list envs, int slot, dict causes)
    cdef Outcome read_one(self, Py_ssize_t env, str cause)
    cdef bytes keep_packed(self, Py_ssize_t env, const Cell* cell)
    cdef read_backup(self, Py_ssize_t env, int backup)


cdef Outcome read_result(ControlBlock block, Py_ssize_t env, str name)
cdef unpacked(Py_ssize_t env, const Cell* cell, str what)
