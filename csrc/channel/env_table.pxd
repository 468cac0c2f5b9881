from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t

from shmvec.native.actions cimport ActionSplitter
from shmvec.native.control_block cimport Board, Desk
from shmvec.native.slots cimport SlotRing
from shmvec.native.message cimport MessageWriter
from shmvec.native.worker_loop cimport Stepper
from shmvec.native.wait cimport patience_t


cdef enum State:
    IDLE, BUSY, READY, FAILED

# What the caller knows about an env.
cdef struct Ticket:
    uint8_t state
    uint8_t op
    uint8_t spare  # the slot with its last good observation; 0 if there is none
    uint8_t ended  # its episode, as of the last reply taken
    int32_t worker
    int32_t previous, next  # in the list of READY envs, which is in order of arrival

# What the caller knows about a worker: harvested <= published <= posted <= queued.
cdef struct Tally:
    uint32_t queued, posted, harvested


cdef class Dispatcher:
    cdef Board board
    cdef Desk* desks
    cdef uint32_t* alarms
    cdef Py_ssize_t envs, workers
    cdef Ticket* tickets  # one more than there are envs: the head of the READY list
    cdef Tally* tallies
    cdef readonly Py_ssize_t busy, ready, failed
    cdef readonly dict prefaces  # by env: an errand to run before its next command
    cdef MessageWriter writer
    cdef Stepper local           # the worker that runs in this process, if any
    cdef Py_ssize_t concurrency  # how many workers may step or reset at once
    cdef ActionSplitter splitter
    cdef SlotRing ring
    cdef int slot
    cdef bint keep_spares, refuse_ended

    cdef int32_t wanted
    cdef uint32_t alarms_seen
    cdef int64_t next_patrol
    cdef patience_t patience

    cpdef send_steps(self, actions, list envs=*)
    cpdef bint wait(self, Py_ssize_t count, double seconds) except -1
    cpdef Py_ssize_t outstanding(self) noexcept
    cdef void release(self, Py_ssize_t env) noexcept
