"""What a caller, its keeper and its workers know about each other, and the bells that wake them."""
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from shmvec.native.memory cimport Memory
from shmvec.native.wait cimport (ALL_SEATS, BELL_SEATS, LINE, bell_ring, bell_t, bell_words,
                                 increment, load_acquire, open_bell, store_release)

cdef enum:
    NOTE_BYTES = 16384


cdef Py_ssize_t bell_count(Py_ssize_t workers) noexcept:
    return (workers + BELL_SEATS - 1) // BELL_SEATS


cdef tuple measure(Py_ssize_t workers):
    """The offsets of the records, CPUs, notes and end. The header and the bells come first."""
    records = LINE * (2 + bell_count(workers))
    cpus = records + (workers + 1) * sizeof(ProcessRecord)
    notes = cpus + LINE * (1 + workers * sizeof(uint32_t) // LINE)
    return records, cpus, notes, notes + (workers + 1) * NOTE_BYTES


cdef class ProcessTable:
    """`pipes` is empty where there are futexes; otherwise the caller's, then each worker's."""

    @staticmethod
    def nbytes(workers):
        return measure(workers)[3]

    def __init__(self, Memory memory not None, Py_ssize_t workers, pipes):
        cdef Py_ssize_t records, cpus, notes, i
        records, cpus, notes, _ = measure(workers)
        self.memory = memory
        self.pipes = pipes
        self.workers = workers
        self.header = <TableHeader*>memory.start
        self.records = <ProcessRecord*>(memory.start + records)
        self.cpus = <uint32_t*>(memory.start + cpus)
        self.notes = memory.start + notes
        self.worker_bells = <bell_t*>PyMem_Calloc(bell_count(workers), sizeof(bell_t))
        if self.worker_bells == NULL:
            raise MemoryError()
        open_bell(&self.caller_bell, <bell_words*>(memory.start + LINE), pipes[:1])
        for i in range(bell_count(workers)):
            open_bell(self.worker_bells + i, <bell_words*>(memory.start + LINE * (2 + i)),
                      pipes[1 + i * BELL_SEATS:1 + (i + 1) * BELL_SEATS])

    def __dealloc__(self):
        PyMem_Free(self.worker_bells)

    cdef void raise_alarm(self) noexcept:
        increment(&self.header.alarms)
        bell_ring(&self.caller_bell, ALL_SEATS)

    # The caller asks.

    def request_restart(self, Py_ssize_t worker):
        cdef ProcessRecord* record = self.records + worker
        if load_acquire(&record.ended) > record.restarts:
            record.note_size = 0
            store_release(&record.restarts, record.ended)

    def request_kill(self, Py_ssize_t worker):
        store_release(&self.records[worker].doomed, self.records[worker].restarts + 1)

    def request_stop(self, double close_timeout):
        self.header.close_timeout = close_timeout
        store_release(&self.header.stopping, True)
        for i in range(bell_count(self.workers)):
            bell_ring(self.worker_bells + <Py_ssize_t>i, ALL_SEATS)

    # The keeper answers.

    def to_start(self, Py_ssize_t count):
        """Those of the first `count` workers that should have a process, and have had none."""
        cdef Py_ssize_t worker
        return [worker for worker in range(count)
                if self.records[worker].started <= load_acquire(&self.records[worker].restarts)]

    def to_kill(self):
        cdef Py_ssize_t worker
        return [worker for worker in range(self.workers)
                if load_acquire(&self.records[worker].doomed) > self.records[worker].ended]

    def record_start(self, Py_ssize_t worker, uint32_t pid):
        self.records[worker].pid = pid
        store_release(&self.records[worker].started, self.records[worker].restarts + 1)

    def record_end(self, Py_ssize_t worker, int exit_code):
        self.records[worker].exit_code = exit_code
        store_release(&self.records[worker].ended, self.records[worker].started)
        self.raise_alarm()

    def record_sweep(self):
        store_release(&self.header.swept, True)

    # Anyone looks.

    def status(self, Py_ssize_t worker):
        """The restarts so far, the pid (0 until it starts) and the exit code (None until then)."""
        cdef ProcessRecord* record = self.records + worker
        cdef uint32_t restarts = load_acquire(&record.restarts)
        exit_code = record.exit_code if load_acquire(&record.ended) > restarts else None
        return restarts, record.pid if load_acquire(&record.started) > restarts else 0, exit_code

    def ended_workers(self):
        cdef Py_ssize_t worker
        return [worker for worker in range(self.workers)
                if load_acquire(&self.records[worker].ended) > self.records[worker].restarts]

    @property
    def stopping(self):
        return load_acquire(&self.header.stopping) != 0

    @property
    def close_timeout(self):
        return self.header.close_timeout

    @property
    def swept(self):
        return load_acquire(&self.header.swept) != 0

    def write_note(self, Py_ssize_t writer, str text):
        """Leaves the caller some last words. The keeper's number is that of the workers."""
        cdef bytes data = text.encode(errors="backslashreplace")[:NOTE_BYTES]
        memcpy(self.notes + writer * NOTE_BYTES, <char*>data, len(data))
        store_release(&self.records[writer].note_size, len(data))

    def note(self, Py_ssize_t writer):
        cdef Py_ssize_t size = load_acquire(&self.records[writer].note_size)
        return (self.notes + writer * NOTE_BYTES)[:size].decode("utf-8", "replace")
