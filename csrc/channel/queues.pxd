from libc.stdint cimport int32_t, int64_t, uint32_t

from shmvec.native.control_block cimport ControlBlock, QueueCounters
from shmvec.native.wait cimport patience_t


# The caller's positions in one worker's queue: collected <= published <= posted <= queued.
cdef struct Cursor:
    uint32_t queued, posted, collected
    bint unlimited  # the first queued command is a call, which `concurrency` does not hold back
    bint doomed     # the worker is being killed, and nothing more is collected from it
    bint abandoned  # the worker has died, and will not be started again


cdef class CommandQueues:
    cdef ControlBlock block
    cdef QueueCounters* counters
    cdef uint32_t* alarms
    cdef Py_ssize_t workers
    cdef Py_ssize_t concurrency  # how many workers may step or reset at once
    cdef Cursor* cursors
    cdef int32_t wanted
    cdef uint32_t alarms_seen
    cdef patience_t patience

    cdef void wake_workers(self) noexcept
    cdef void await_replies(self, Py_ssize_t count, int64_t timeout_ns) noexcept
    cdef void clear(self, Py_ssize_t worker) noexcept


cdef inline void enqueue(CommandQueues queues, Py_ssize_t worker, uint32_t env,
                         bint unlimited) noexcept:
    """Adds `env` to a worker's queue. The worker does not see it until `wake_workers`."""
    cdef Cursor* cursor = queues.cursors + worker
    cdef uint32_t* entry = queues.block.queue_entry(worker, cursor.queued)
    # In lockstep the entry rarely changes. If it is not written, its line stays in the worker's
    # cache.
    if entry[0] != env:
        entry[0] = env
    if cursor.queued == cursor.posted:
        cursor.unlimited = unlimited
    cursor.queued += 1
