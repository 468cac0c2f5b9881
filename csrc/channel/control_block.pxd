cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t

from shmvec.native.memory cimport Memory
from shmvec.native.message cimport Cell, MessageWriter, after
from shmvec.native.process_table cimport ProcessTable
from shmvec.native.sparse_file cimport SparseFile
from shmvec.native.wait cimport LINE


cdef extern from "compiler.h":
    void prefetch_to_write(void* address)


# What a command asks of an env.
cpdef enum Op:
    STEP    # the argument is an action
    RESET   # the argument is a dict of the keyword arguments
    REPEAT  # gives the last observation again, and if the argument is true, its info too
    CALL    # the argument is a function, which is called with the HostedEnv
    # Resets a spare, which keeps the result for its next autoreset. The argument tells whether this
    # is part of a reset by the user, and so has that call's timeout.
    PREPARE

# What a worker is doing. The caller reads this for its timeouts and its errors.
cpdef enum Phase:
    BUILDING, WAITING, STEPPING, RESETTING, AUTORESETTING, CALLING

# How a command has ended.
cpdef enum OutcomeKind:
    RESULT   # the reply has what the env returned
    LOST     # a failure has ended the episode, and this step stands in for the env's
    ERROR

# What a message starts with, before the argument or the reply itself.
cdef enum Lead:
    NO_LEAD
    PLAN    # a shmvec.worker.calls.Plan; the worker clears the lead once the plan has run
    ENDING  # the last step of an episode, for the spare, or in case the reset after it fails

cdef enum:
    MAILBOX_BYTES = 32896  # not a power of two, or all mailboxes would share a few cache sets
    NOT_CALLED = -1
    IN_AREA = 255  # in place of a slot: the area of the rollout that is under way
    IN_TRAY = 1    # in place of a spilled message's size, which is never so small

# A command on its way to an env, or the reply on its way back. The message follows directly.
cdef struct Mailbox:
    uint32_t row      # the observation goes into this row
    uint8_t slot      # of this slot
    uint8_t backup    # and, unless this is 0, into the batch's row in this backup slot
    uint8_t op
    uint8_t lead
    uint8_t ended     # whether the episode has ended: before the command, and then after it
    uint8_t kind      # for an ERROR, the message is what the table's `report_of` returns
    uint8_t terminated
    uint8_t truncated
    uint32_t spilled  # the size of the message, if it is in the spill file; or IN_TRAY
    float step_seconds, reset_seconds  # how long the env's call took, or NOT_CALLED
    double reward
    uint32_t endings  # for a batched env: how many of its rows' episodes its step has ended
    uint32_t spill_size  # of the mailbox's own stretch of the spill file
    int64_t spill_start

cdef struct SpillHeader:
    int64_t end      # where the last stretch that was handed out ends
    uint32_t wasted  # whether any stretch is out of use, so that compacting would free it

# Where the present rollout's area lies. The caller changes this header only while no command is to
# write its observation into an area.
cdef struct AreaHeader:
    int64_t offset, size  # in the file of the areas
    int64_t rows

# The positions in a worker's queue, which wrap around.
cdef struct QueueCounters:
    uint32_t posted     # by the caller: commands so far
    char after_posted[LINE - 4]
    uint32_t published  # by the worker: replies handed back so far
    char after_published[LINE - 4]
    # By the worker: commands finished so far, and its Phase. These two are for supervision. They
    # have their own cache line, apart from `published`, which the caller polls.
    uint32_t finished
    uint32_t phase
    char after_phase[LINE - 8]


cdef class ControlBlock:
    cdef object segment
    cdef Memory memory
    cdef readonly ProcessTable processes
    cdef SparseFile spill
    cdef readonly Py_ssize_t envs
    cdef SpillHeader* spill_header
    cdef SparseFile areas
    cdef AreaHeader* area
    cdef uint32_t* eager  # whether the rollout under way wants each reply at once
    cdef QueueCounters* counters
    cdef uint32_t* queues  # of env numbers; each worker's is a ring
    cdef Py_ssize_t queue_length
    cdef char* mailboxes
    cdef Memory trays
    cdef Py_ssize_t tray_bytes  # for each env; 0 if there are no trays

    @cython.final
    cdef inline Mailbox* mailbox(self, Py_ssize_t env) noexcept:
        return <Mailbox*>(self.mailboxes + env * MAILBOX_BYTES)

    @cython.final
    cdef inline uint32_t* queue_entry(self, Py_ssize_t worker, uint32_t position) noexcept:
        return self.queues + worker * self.queue_length + (position & (self.queue_length - 1))

    cdef char* tray(self, const Mailbox* mailbox) noexcept
    cdef int spill_message(self, Mailbox* mailbox, MessageWriter writer) except -1
    cdef int spill_and_free(self, Mailbox* mailbox, MessageWriter writer) except -1
    cdef const Cell* read_spilled(self, Mailbox* mailbox, list keep) except NULL
    cdef void free_stretch(self, Mailbox* mailbox) noexcept
    cdef int compact_spill(self) except -1


cdef inline void prefetch_mailbox(Mailbox* mailbox) noexcept:
    """Starts to fetch the first two cache lines of a mailbox.

    They are in the other process's cache, and fetching them takes as long as a cheap step.
    """
    prefetch_to_write(mailbox)
    prefetch_to_write(<char*>mailbox + 64)


cdef inline bint is_transition(const Mailbox* reply) noexcept:
    """Whether a reply is a step that an env has taken.

    An episode's last step may come from a spare or a restarted env, which has taken no step itself.
    """
    return reply.kind == RESULT and (
        reply.step_seconds != NOT_CALLED or reply.terminated or reply.truncated)


cdef inline void begin_message(ControlBlock block, Mailbox* mailbox, MessageWriter writer) noexcept:
    # A command with a plan may go to a new process, which has yet to map the trays.
    if block.tray_bytes and mailbox.op != CALL and mailbox.lead != PLAN:
        mailbox.spilled = IN_TRAY
        writer.begin(block.tray(mailbox), block.tray_bytes)
    else:
        mailbox.spilled = 0
        writer.begin(<char*>(mailbox + 1), MAILBOX_BYTES - sizeof(Mailbox))


cdef inline int end_message(ControlBlock block, Mailbox* mailbox, MessageWriter writer) except -1:
    return writer.overflowed and block.spill_and_free(mailbox, writer)


cdef inline const Cell* open_message(ControlBlock block, Mailbox* mailbox, list keep) except NULL:
    """Returns the first cell of the mailbox's message.

    The cell is valid while `keep` lives and the mailbox belongs to this process.
    """
    return block.read_spilled(mailbox, keep) if mailbox.spilled else <const Cell*>(mailbox + 1)


cdef inline const Cell* open_reply(ControlBlock block, Mailbox* mailbox, list keep) except NULL:
    cdef const Cell* cell = open_message(block, mailbox, keep)
    return after(cell) if mailbox.lead == ENDING else cell
