from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t

from shmvec.native.memory cimport Memory
from shmvec.native.message cimport Cell, MessageWriter
from shmvec.native.wait cimport bell_t


cpdef enum Op:
    STEP    # with an action
    RESET   # with the keyword arguments
    REPEAT  # write the last observation again, for an env that a masked reset leaves out
    ERRAND  # run a pickled Python call

cpdef enum Phase:
    BUILDING, WAITING, STEPPING, RESETTING, AUTORESETTING, RUNNING_ERRAND

cdef enum:
    LINE = 128           # words that different processes write stay this far apart
    MAILBOX_BYTES = 32896  # not a power of two, or all mailboxes would share a few cache sets

# A command on its way to an env, or the reply on its way back. The message follows directly.
cdef struct Mailbox:
    uint8_t op
    uint8_t prefaced  # the message starts with an errand that builds the env
    uint8_t slot      # where the observation goes
    uint8_t spare     # where a second copy of it goes; 0 for nowhere
    uint8_t failed    # the message is an ErrorReport
    uint8_t terminated
    uint8_t truncated
    uint8_t spilled   # the message is in the spill file
    Py_ssize_t size
    double reward
    int64_t spill_start, spill_size  # its stretch of the spill file

cdef struct Header:
    uint32_t alarms    # counts failures and deaths, to end the caller's wait early
    uint32_t stopping  # set by the keeper
    int64_t spill_end    # of the last stretch that was handed out
    uint32_t outgrown    # there are stretches that will not be used again

# One per worker. The counters wrap around.
cdef struct Desk:
    uint32_t posted    # by the caller: commands in the queue so far
    char after_caller[LINE - 4]
    uint32_t published  # by the worker: replies handed back so far
    char after_published[LINE - 4]
    uint32_t finished  # by the worker, for supervision, and apart from the word that is polled
    uint32_t phase
    char after_worker[LINE - 8]
    uint32_t pid       # by the keeper
    uint32_t ended
    int32_t exit_code
    char after_keeper[LINE - 12]


cdef class Board:
    cdef Memory memory
    cdef int spill
    cdef readonly Py_ssize_t envs, workers
    cdef Header* header
    cdef Desk* desks
    cdef uint32_t* cpus    # where each process runs: see placement.h
    cdef uint32_t* queues  # of env numbers; each worker's is a ring
    cdef Py_ssize_t queue_length
    cdef char* mailboxes   # one per env, then for notes: one per worker, and the keeper's
    cdef bell_t caller_bell
    cdef bell_t* worker_bells  # one for every BELL_SEATS workers

    cdef inline Mailbox* mailbox(self, Py_ssize_t index) noexcept:
        return <Mailbox*>(self.mailboxes + index * MAILBOX_BYTES)

    cdef inline uint32_t* queue_entry(self, Py_ssize_t worker, uint32_t position) noexcept:
        return self.queues + worker * self.queue_length + (position & (self.queue_length - 1))

    cdef void begin_message(self, Py_ssize_t index, MessageWriter writer) noexcept
    cdef int end_message(self, Py_ssize_t index, MessageWriter writer) except -1
    cdef const Cell* open_message(self, Py_ssize_t index, list keep) except NULL
    cdef int compact_spill(self) except -1
    cdef void clear_queue(self, Py_ssize_t worker) noexcept
    cdef void raise_alarm(self) noexcept
