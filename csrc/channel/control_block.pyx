"""The control segment: a mailbox per env, and a desk and a queue per worker.

A mailbox belongs to the caller until its env number is in the worker's queue and `posted` counts
it. It then belongs to the worker until `published` counts it. Both counters are stored with
release order and loaded with acquire order, which also publishes the observation.

A message too long for its mailbox goes to the mailbox's own stretch of the spill file. Unlike a
pipe, that never blocks, and an interrupted reader leaves nothing half read. Stretches are handed
out as they are needed, because a limit on file size counts holes too.
"""
import os

from shmvec.system.limits import naming_limits

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.errno cimport errno
from libc.stdint cimport int64_t, uint32_t
from posix.unistd cimport pread, pwrite

from shmvec.native.memory cimport Memory
from shmvec.native.message cimport Cell, MessageWriter, unpack
from shmvec.native.wait cimport (ALL_SEATS, BELL_SEATS, bell_ring, bell_t, bell_words, increment,
                                 load_acquire, open_bell, store_release)


cdef extern from *:
    int64_t fetch_add "__sync_fetch_and_add"(int64_t* word, int64_t amount)


cdef tuple measure(Py_ssize_t envs, Py_ssize_t workers):
    """The length of a queue, and the offsets of the desks, CPUs, queues, mailboxes and end."""
    cdef Py_ssize_t queue_length = LINE // sizeof(uint32_t)
    while queue_length * workers < envs:
        queue_length *= 2  # a power of two keeps its place when the counters wrap
    desks = LINE * (2 + bell_count(workers))
    cpus = desks + workers * sizeof(Desk)
    queues = cpus + LINE * (1 + workers * sizeof(uint32_t) // LINE)
    mailboxes = queues + workers * queue_length * sizeof(uint32_t)
    end = mailboxes + (envs + workers + 1) * MAILBOX_BYTES
    return queue_length, desks, cpus, queues, mailboxes, end


cdef Py_ssize_t bell_count(Py_ssize_t workers) noexcept:
    return (workers + BELL_SEATS - 1) // BELL_SEATS


@cython.final
cdef class Board:
    """`pipes` is empty where there are futexes; otherwise the caller's, then each worker's."""

    @staticmethod
    def nbytes(envs, workers):
        return measure(envs, workers)[5]

    def __init__(self, Memory memory not None, int spill, envs, workers, pipes):
        cdef Py_ssize_t desks, cpus, queues, mailboxes, i
        self.queue_length, desks, cpus, queues, mailboxes, _ = measure(envs, workers)
        self.memory = memory
        self.spill = spill
        self.envs = envs
        self.workers = workers
        self.header = <Header*>memory.start
        self.desks = <Desk*>(memory.start + desks)
        self.cpus = <uint32_t*>(memory.start + cpus)
        self.queues = <uint32_t*>(memory.start + queues)
        self.mailboxes = memory.start + mailboxes
        self.worker_bells = <bell_t*>PyMem_Calloc(bell_count(workers), sizeof(bell_t))
        if self.worker_bells == NULL:
            raise MemoryError()
        open_bell(&self.caller_bell, <bell_words*>(memory.start + LINE), pipes[:1])
        for i in range(bell_count(workers)):
            open_bell(self.worker_bells + i, <bell_words*>(memory.start + LINE * (2 + i)),
                      pipes[1 + i * BELL_SEATS:])

    def __dealloc__(self):
        PyMem_Free(self.worker_bells)

    cdef void begin_message(self, Py_ssize_t index, MessageWriter writer) noexcept:
        writer.begin(<char*>(self.mailbox(index) + 1), MAILBOX_BYTES - sizeof(Mailbox))

    cdef int end_message(self, Py_ssize_t index, MessageWriter writer) except -1:
        cdef Mailbox* mailbox = self.mailbox(index)
        mailbox.size = writer.size
        mailbox.spilled = writer.overflowed
        if writer.overflowed:
            self.header.outgrown |= mailbox.op == ERRAND
            if mailbox.spill_size < writer.size:
                self.header.outgrown |= mailbox.spill_size != 0
                # Growing by a factor bounds the waste where there is no pause to compact in.
                mailbox.spill_size = max(writer.size, mailbox.spill_size * 3 // 2)
                mailbox.spill_start = fetch_add(&self.header.spill_end, mailbox.spill_size)
            try:
                transfer(self.spill, mailbox.spill_start, writer.start, writer.size, True)
            except OSError:
                self.header.outgrown = True
                raise
            writer.begin(NULL, 0)
        return 0

    cdef const Cell* open_message(self, Py_ssize_t index, list keep) except NULL:
        """The message's first cell. It is valid while `keep` lives and the mailbox is ours."""
        cdef Mailbox* mailbox = self.mailbox(index)
        if not mailbox.spilled:
            return <Cell*>(mailbox + 1)
        cdef bytearray message = bytearray(mailbox.size)
        transfer(self.spill, mailbox.spill_start, message, mailbox.size, False)
        keep.append(message)
        return <Cell*><char*>message

    cdef int compact_spill(self) except -1:
        """Takes back every stretch. Only while no mailbox holds a command or a reply."""
        cdef Py_ssize_t index
        for index in range(self.envs, self.envs + self.workers):
            if self.mailbox(index).size:
                return 0
        for index in range(self.envs + self.workers):
            self.mailbox(index).spill_size = 0
        self.header.spill_end = self.header.outgrown = 0
        os.ftruncate(self.spill, 0)
        return 0

    cdef void clear_queue(self, Py_ssize_t worker) noexcept:
        """Only for a worker that has ended."""
        cdef Desk* desk = self.desks + worker
        desk.posted = desk.published = desk.finished = 0

    cdef void raise_alarm(self) noexcept:
        increment(&self.header.alarms)
        bell_ring(&self.caller_bell, ALL_SEATS)

    def write_note(self, Py_ssize_t worker, value, dumps):
        """Leaves a value in the worker's own mailbox, before it starts or as it ends."""
        cdef MessageWriter writer = MessageWriter(dumps)
        self.mailbox(self.envs + worker).size = 0
        self.begin_message(self.envs + worker, writer)
        writer.put(value, "a worker's note")
        self.end_message(self.envs + worker, writer)

    def take_note(self, Py_ssize_t worker):
        cdef list keep = []
        if self.mailbox(self.envs + worker).size == 0:
            return None
        note = unpack(self.open_message(self.envs + worker, keep))
        self.mailbox(self.envs + worker).size = 0
        return note

    def clear_desk(self, Py_ssize_t worker):
        """Readies the desk of a worker that has ended for its successor."""
        cdef Desk* desk = self.desks + worker
        desk.pid = desk.ended = 0
        desk.phase = BUILDING

    def record_start(self, Py_ssize_t worker, uint32_t pid):
        store_release(&self.desks[worker].pid, pid)

    def record_end(self, Py_ssize_t worker, int exit_code):
        self.desks[worker].exit_code = exit_code
        store_release(&self.desks[worker].ended, True)
        self.raise_alarm()

    def pid(self, Py_ssize_t worker):
        return load_acquire(&self.desks[worker].pid)

    def exit_code(self, Py_ssize_t worker):
        """None while the worker runs."""
        return self.desks[worker].exit_code if load_acquire(&self.desks[worker].ended) else None

    def ended_workers(self):
        cdef Py_ssize_t worker
        return [worker for worker in range(self.workers) if load_acquire(&self.desks[worker].ended)]

    def activity(self, Py_ssize_t worker):
        """None if the queue is empty; else the replies so far, and the current env and phase."""
        cdef Desk* desk = self.desks + worker
        cdef uint32_t finished = load_acquire(&desk.finished)
        if finished == load_acquire(&desk.posted):
            return None
        return finished, self.queue_entry(worker, finished)[0], Phase(load_acquire(&desk.phase))

    def stop_workers(self):
        store_release(&self.header.stopping, True)
        for i in range(bell_count(self.workers)):
            bell_ring(self.worker_bells + <Py_ssize_t>i, ALL_SEATS)

    @property
    def stopping(self):
        return load_acquire(&self.header.stopping) != 0


cdef int transfer(int spill, int64_t start, char* data, Py_ssize_t size, bint out) except -1:
    cdef Py_ssize_t moved, done = 0
    cdef int code
    while done < size:
        if out:
            moved = pwrite(spill, data + done, size - done, start + done)
        else:
            moved = pread(spill, data + done, size - done, start + done)
        if moved <= 0:
            code = errno
            with naming_limits(f"pass a message of {size} bytes"):
                raise OSError(code, f"cannot pass a message of {size} bytes: {os.strerror(code)}")
        done += moved
    return 0
