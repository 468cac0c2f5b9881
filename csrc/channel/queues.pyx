"""The caller's end of the workers' queues: wakes the workers, and waits for them."""
cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int32_t, int64_t, uint32_t

from shmvec.native.control_block cimport BUILDING, ControlBlock
from shmvec.native.wait cimport (BELL_SEATS, bell_ring, bell_t, bell_wait, load_acquire, seat_of,
                                 store_release)


@cython.final
cdef class CommandQueues:
    def __init__(self, ControlBlock block not None, concurrency):
        self.block = block
        self.counters = block.counters
        self.alarms = &block.processes.header.alarms
        self.workers = block.processes.workers
        self.concurrency = min(concurrency or self.workers, self.workers)
        self.cursors = <Cursor*>PyMem_Calloc(self.workers, sizeof(Cursor))
        if self.cursors == NULL:
            raise MemoryError()

    def __dealloc__(self):
        PyMem_Free(self.cursors)

    cdef void wake_workers(self) noexcept:
        """Posts the queued commands, as far as the limit on concurrency allows.

        The caller enforces that limit. If the workers shared a semaphore instead, one of them could
        die while holding it.
        """
        cdef Py_ssize_t worker, room = self.concurrency
        cdef uint32_t seats = 0
        cdef Cursor* cursor
        if self.concurrency < self.workers:
            for worker in range(self.workers):
                room -= self.cursors[worker].posted != self.cursors[worker].collected
        for worker in range(self.workers):
            cursor = self.cursors + worker
            if cursor.posted != cursor.queued and (room > 0 or cursor.unlimited):
                room -= 1
                cursor.posted = cursor.queued
                store_release(&self.counters[worker].posted, cursor.posted)
                seats |= seat_of(worker)
            if seats and (worker + 1 == self.workers or (worker + 1) % BELL_SEATS == 0):
                bell_ring(self.block.processes.worker_bells + worker // BELL_SEATS, seats)
                seats = 0

    cdef void await_replies(self, Py_ssize_t count, int64_t timeout_ns) noexcept:
        """Waits for up to `timeout_ns`, until `count` replies can be collected or an alarm comes.

        With a limit on concurrency, the wait also ends once a worker may have finished its
        commands, so that another worker can be let in.
        """
        cdef bell_t* bell = &self.block.processes.caller_bell
        cdef Py_ssize_t worker
        cdef int32_t backlog
        self.wanted = count
        if self.concurrency < self.workers:
            for worker in range(self.workers):
                backlog = self.cursors[worker].posted - self.cursors[worker].collected
                if backlog:
                    self.wanted = min(self.wanted, backlog)
        # The GIL is released only for a real wait. Releasing it and taking it straight back would
        # starve other threads.
        if lacking_replies(<void*>self) > 0:
            with nogil:
                bell_wait(bell, 1, lacking_replies, <void*>self, &self.patience, timeout_ns)

    cdef void clear(self, Py_ssize_t worker) noexcept:
        """Empties the queue of a worker whose process has ended, ready for its next process."""
        self.cursors[worker] = Cursor(0, 0, 0, False, False, False)
        self.counters[worker].posted = self.counters[worker].published = 0
        self.counters[worker].finished = 0
        self.counters[worker].phase = BUILDING
        self.wake_workers()


cdef int32_t lacking_replies(void* queues) noexcept nogil:
    cdef Cursor* cursors = (<CommandQueues>queues).cursors
    cdef int32_t lacking = (<CommandQueues>queues).wanted
    cdef Py_ssize_t worker
    if load_acquire((<CommandQueues>queues).alarms) != (<CommandQueues>queues).alarms_seen:
        return 0
    for worker in range((<CommandQueues>queues).workers):
        if cursors[worker].posted != cursors[worker].collected and not cursors[worker].doomed:
            lacking -= <int32_t>(load_acquire(&(<CommandQueues>queues).counters[worker].published)
                                 - cursors[worker].collected)
    return lacking
