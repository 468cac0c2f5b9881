"""The memory that commands and replies pass through: a mailbox per env and a queue per worker.

A mailbox belongs to the caller until its env's number is in the worker's queue and `posted` counts
that entry. The mailbox then belongs to the worker until `published` counts the entry. Both counters
are stored with release order and loaded with acquire order. So whoever gets the mailbox sees all
that the other side wrote before, including the observation in its slot.

A message too long for its mailbox goes to the mailbox's own stretch of the spill file. Unlike a
pipe, a file never blocks, and an interrupted reader leaves nothing half read. Stretches are handed
out only as they are needed, because a limit on file size also counts the holes in a file.

A large batched env would spill in every step, which takes two more copies and system calls. So it
gets a *tray* once its size is known: shared memory that takes the place of its mailbox's own.
"""
from shmvec.system.limits import naming_limits

from libc.stdint cimport int64_t, uint32_t

from shmvec.native.memory cimport Memory
from shmvec.native.message cimport Cell, MessageWriter
from shmvec.native.process_table cimport ProcessTable
from shmvec.native.sparse_file cimport SparseFile
from shmvec.native.wait cimport LINE


cdef extern from "compiler.h":
    int64_t fetch_and_add_64(int64_t* word, int64_t amount)


cdef tuple measure(Py_ssize_t envs, Py_ssize_t workers):
    """Returns the length of a queue, and the offsets of the queues, the mailboxes and the end."""
    cdef Py_ssize_t queue_length = LINE // sizeof(uint32_t)
    while queue_length * workers < envs:
        queue_length *= 2  # with a power of two, no entry is skipped when the counters wrap
    queues = LINE + workers * sizeof(QueueCounters)
    mailboxes = queues + workers * queue_length * sizeof(uint32_t)
    return queue_length, queues, mailboxes, mailboxes + envs * MAILBOX_BYTES


cdef class ControlBlock:
    @staticmethod
    def nbytes(envs, workers):
        return measure(envs, workers)[3]

    def __init__(self, segment, SparseFile spill not None, SparseFile areas not None, envs,
                 ProcessTable processes not None):
        cdef Py_ssize_t queues, mailboxes
        self.queue_length, queues, mailboxes, size = measure(envs, processes.workers)
        self.segment = segment
        self.memory = memory = <Memory?>segment.map(size)
        self.spill, self.areas = spill, areas
        self.envs = envs
        self.processes = processes
        self.spill_header = <SpillHeader*>memory.start
        self.area = <AreaHeader*>(memory.start + LINE // 2)
        self.eager = <uint32_t*>(self.area + 1)
        self.counters = <QueueCounters*>(memory.start + LINE)
        self.queues = <uint32_t*>(memory.start + queues)
        self.mailboxes = memory.start + mailboxes

    def __reduce__(self):
        return ControlBlock, (self.segment, self.spill, self.areas, self.envs, self.processes)

    def open_trays(self, Memory trays not None):
        self.trays, self.tray_bytes = trays, trays.size // self.envs

    cdef char* tray(self, const Mailbox* mailbox) noexcept:
        cdef Py_ssize_t env = (<char*>mailbox - self.mailboxes) // MAILBOX_BYTES
        return self.trays.start + env * self.tray_bytes

    cdef int spill_message(self, Mailbox* mailbox, MessageWriter writer) except -1:
        cdef int lead = mailbox.lead
        # If this process were killed during the write, the caller might not be able to read the
        # ending. So the mailbox claims to have none until the write is complete.
        if lead == ENDING:
            mailbox.lead = NO_LEAD
        if mailbox.op == CALL or 0 < mailbox.spill_size < writer.size:
            self.spill_header.wasted = True
        if mailbox.spill_size < writer.size:
            # The old stretch is wasted until the file is compacted, which needs all envs to be
            # idle. Growing by a factor bounds the waste if that never happens.
            mailbox.spill_size = max(writer.size, mailbox.spill_size // 2 * 3)
            mailbox.spill_start = fetch_and_add_64(&self.spill_header.end, mailbox.spill_size)
        cdef Py_ssize_t size = writer.size
        try:
            self.spill.write(mailbox.spill_start, writer.start, size)
        except OSError:
            self.spill_header.wasted = True
            with naming_limits(f"pass a message of {size} bytes after {mailbox.spill_start} more"):
                raise
        mailbox.spilled = size
        mailbox.lead = lead
        return 0

    cdef int spill_and_free(self, Mailbox* mailbox, MessageWriter writer) except -1:
        try:
            return self.spill_message(mailbox, writer)
        finally:
            writer.begin(NULL, 0)

    cdef const Cell* read_spilled(self, Mailbox* mailbox, list keep) except NULL:
        if mailbox.spilled == IN_TRAY:
            return <Cell*>self.tray(mailbox)
        cdef bytearray message = self.spill.read(mailbox.spill_start, mailbox.spilled)
        keep.append(message)
        return <Cell*><char*>message

    cdef void free_stretch(self, Mailbox* mailbox) noexcept:
        """Frees the memory of a mailbox's stretch after a call.

        A step's stretch is kept instead, since the next step will probably need it.
        """
        if mailbox.spill_size:
            self.spill.free(mailbox.spill_start, mailbox.spill_size)

    cdef int compact_spill(self) except -1:
        """Empties the spill file. Call this only while no mailbox holds a command or a reply."""
        cdef Py_ssize_t env
        for env in range(self.envs):
            self.mailbox(env).spill_size = 0
        self.spill_header[0] = SpillHeader(0, False)
        return self.spill.clear()
