"""What a caller, its keeper and its workers know about each other, and the bells that wake them."""
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.string cimport memcpy, memset

from shmvec.native.memory cimport Memory
from shmvec.native.signals cimport STACK_BYTES, publish_stack, signal_words
from shmvec.native.wait cimport (ALL_SEATS, BELL_SEATS, LINE, bell_ring, bell_t, bell_words,
                                 increment, load_acquire, now_ns, open_bell, seat_of,
                                 store_release)


cdef extern from "observer.h":
    void become_worker(signal_words* words, const int64_t* keeper_signalled, int stack_pipe)
    void die_unless_shared(int number, int sender) nogil
    void handle_job_signal(int number)
    void handle_crash(int number)
    void call_observer(signal_words* words)
    bint start_observer(int dump_signal, int dump_descriptor, int keeper, int hurry_signal,
                        void* (*hurry)(void*) noexcept nogil)

cdef enum:
    NOTE_BYTES = 8192
    HEADER_BYTES = 4 * LINE
    SNAPSHOTS = 1024

MAX_SNAPSHOTS = SNAPSHOTS

cdef object hurry = None


cdef Py_ssize_t bell_count(Py_ssize_t workers) noexcept:
    return (workers + BELL_SEATS - 1) // BELL_SEATS


cdef tuple measure(Py_ssize_t workers):
    """Returns the offsets of the records, the CPUs, the notes, the signal words and the end.

    The header and the bells come before the records, and the snapshots after the signal words.
    """
    records = HEADER_BYTES + LINE * (1 + bell_count(workers))
    cpus = records + (workers + 1) * sizeof(ProcessRecord)
    notes = cpus + LINE * (1 + workers * sizeof(uint32_t) // LINE)
    signals = notes + (workers + 1) * NOTE_BYTES
    end = signals + workers * sizeof(signal_words) + SNAPSHOTS * sizeof(SnapshotRecord)
    return records, cpus, notes, signals, end


cdef void* run_hurry(void* unused) noexcept nogil:
    with gil:
        hurry()
    return NULL


cdef class ProcessTable:
    """The table in shared memory through which the caller, the keeper and the workers talk.

    `pipes` is empty where the system has futexes. Otherwise it has the pipe that wakes the caller,
    and then the pipe that wakes each worker.
    """

    @staticmethod
    def nbytes(workers):
        return measure(workers)[4]

    def __init__(self, segment, Py_ssize_t workers, pipes):
        cdef Py_ssize_t records, cpus, notes, signals, i
        records, cpus, notes, signals, size = measure(workers)
        self.segment = segment
        self.memory = memory = <Memory?>segment.map(size)
        self.pipes = pipes
        self.workers = workers
        self.header = <TableHeader*>memory.start
        self.records = <ProcessRecord*>(memory.start + records)
        self.cpus = <uint32_t*>(memory.start + cpus)
        self.notes = memory.start + notes
        self.signals = <signal_words*>(memory.start + signals)
        self.snapshot_records = <SnapshotRecord*>(self.signals + workers)
        self.worker_bells = <bell_t*>PyMem_Calloc(bell_count(workers), sizeof(bell_t))
        if self.worker_bells == NULL:
            raise MemoryError()
        open_bell(&self.caller_bell, <bell_words*>(memory.start + HEADER_BYTES), pipes[:1])
        for i in range(bell_count(workers)):
            open_bell(self.worker_bells + i, self.caller_bell.words + 1 + i,
                      pipes[1 + i * BELL_SEATS:1 + (i + 1) * BELL_SEATS])

    def __reduce__(self):
        return ProcessTable, (self.segment, self.workers, self.pipes)

    def __dealloc__(self):
        PyMem_Free(self.worker_bells)

    cdef void raise_alarm(self) noexcept:
        increment(&self.header.alarms)
        bell_ring(&self.caller_bell, ALL_SEATS)

    # The caller's requests.

    def request_restart(self, Py_ssize_t worker):
        cdef ProcessRecord* record = self.records + worker
        if load_acquire(&record.ended) > record.restarts:
            record.note_size = record.refusal = record.task = record.overran = 0
            memset(self.signals + worker, 0, sizeof(signal_words))
            store_release(&record.restarts, record.ended)

    def request_retirement(self, Py_ssize_t worker, snapshot=None):
        self.records[worker].source = 0 if snapshot is None else 1 + snapshot
        store_release(&self.records[worker].retired, self.records[worker].restarts + 1)
        bell_ring(self.worker_bells + worker // BELL_SEATS, seat_of(worker))

    def request_stack(self, Py_ssize_t worker):
        call_observer(self.signals + worker)

    def expect_termination(self, Py_ssize_t worker):
        store_release(&self.signals[worker].terminated, True)

    def limit_closing(self, double close_timeout, double close_bound):
        self.header.close_timeout = close_timeout
        self.header.close_bound = close_bound

    def limit_call(self, Py_ssize_t worker, float seconds):
        self.records[worker].call_timeout = seconds

    def call_timeout(self, Py_ssize_t worker):
        return self.records[worker].call_timeout

    def request_stop(self):
        store_release(&self.header.stopping, True)
        for i in range(bell_count(self.workers)):
            bell_ring(self.worker_bells + <Py_ssize_t>i, ALL_SEATS)

    # Methods for the keeper.

    def to_start(self, Py_ssize_t count):
        """Returns the workers, among the first `count`, whose process has yet to be started."""
        cdef Py_ssize_t worker
        return [worker for worker in range(count)
                if self.records[worker].started <= load_acquire(&self.records[worker].restarts)]

    def record_start(self, Py_ssize_t worker, uint32_t pid):
        self.records[worker].pid = pid
        store_release(&self.records[worker].started, self.records[worker].restarts + 1)

    def record_end(self, Py_ssize_t worker, int exit_code):
        self.records[worker].exit_code = exit_code
        store_release(&self.records[worker].ended, self.records[worker].started)
        self.raise_alarm()

    def record_crash(self, Py_ssize_t worker, bytes stack):
        """Records a crashed worker's stack on Windows, where the worker cannot do so itself."""
        cdef Py_ssize_t size = min(len(stack), STACK_BYTES)
        memcpy(self.signals[worker].stack, <char*>stack, size)
        publish_stack(self.signals + worker, size, True)

    def record_sweep(self):
        store_release(&self.header.swept, True)

    def record_signal(self, int number):
        self.header.keeper_signalled[number % 32] = now_ns()

    def tick(self):
        increment(&self.header.ticks)

    def record_overrun(self, Py_ssize_t worker, float seconds):
        # Only the first overrun is kept. Later tasks merely run out of the time that is left.
        if not self.records[worker].overran:
            self.records[worker].overran = seconds
            self.records[worker].overran_in = self.records[worker].task

    def request_hurry(self, Py_ssize_t worker):
        store_release(&self.signals[worker].hurry, True)
        call_observer(self.signals + worker)

    # Methods for a worker.

    def handle_signals(self, Py_ssize_t worker, int stack_pipe, job, crash):
        """Installs the handlers of signals.h, for as long as the process lives."""
        Py_INCREF(self)
        become_worker(self.signals + worker, self.header.keeper_signalled, stack_pipe)
        for number in job:
            handle_job_signal(number)
        for number in crash:
            handle_crash(number)

    def on_job_signal(self, int number, frame):
        """Does what the handler in signals.h does, in the form that `signal.signal` takes."""
        with nogil:
            die_unless_shared(number, 0)

    def observe(self, int dump_signal, int dump_descriptor, int keeper, int hurry_signal, on_hurry):
        """Starts the thread of observer.h. Call it after `handle_signals`."""
        global hurry
        hurry = on_hurry
        if not start_observer(dump_signal, dump_descriptor, keeper, hurry_signal, run_hurry):
            raise RuntimeError("can't start new thread")

    def begin_task(self, Py_ssize_t worker, int task):
        store_release(<uint32_t*>&self.records[worker].task, task)

    def take_hurry(self, Py_ssize_t worker):
        """Returns whether the keeper has asked the worker to hurry, and clears the request.

        The GIL is held throughout, so only one thread can take a request.
        """
        if not load_acquire(&self.signals[worker].hurry):
            return False
        store_release(&self.signals[worker].hurry, False)
        return True

    def pause(self, Py_ssize_t worker, bint paused):
        store_release(&self.signals[worker].at_terminal, paused)

    # Snapshots, in the order of a snapshot's life.

    def reserve_snapshot(self):
        """Returns the number for a new snapshot, or None if no record is free."""
        cdef SnapshotRecord* record
        cdef Py_ssize_t number
        for number in range(SNAPSHOTS):
            record = self.snapshot_records + number
            if not (record.is_wanted or load_acquire(&record.pid)):
                record.is_wanted, record.request = True, 0
                return number
        return None

    def record_snapshot(self, Py_ssize_t number, uint32_t pid):
        store_release(&self.snapshot_records[number].pid, pid)

    def snapshots(self):
        """Returns {number: pid} for the snapshots that have a process."""
        cdef Py_ssize_t number
        return {number: self.snapshot_records[number].pid for number in range(SNAPSHOTS)
                if load_acquire(&self.snapshot_records[number].pid)}

    def source(self, Py_ssize_t worker):
        """Returns the snapshot that the worker's process is to be a copy of, or None."""
        cdef ProcessRecord* record = self.records + worker
        is_due = load_acquire(&record.retired) == load_acquire(&record.restarts)
        return record.source - 1 if is_due and record.source else None

    def request_copy(self, Py_ssize_t number, Py_ssize_t worker):
        self.snapshot_records[number].answer = 0
        store_release(&self.snapshot_records[number].request, 1 + worker)

    def take_copy_request(self, Py_ssize_t number):
        """Returns the worker that needs a copy, or None."""
        if not (request := load_acquire(&self.snapshot_records[number].request)):
            return None
        self.snapshot_records[number].request = 0
        return request - 1

    def answer_copy_request(self, Py_ssize_t number, int32_t pid):
        store_release(&self.snapshot_records[number].answer, <uint32_t>pid)

    def copy_answer(self, Py_ssize_t number):
        return <int32_t>load_acquire(&self.snapshot_records[number].answer)

    def record_refusal(self, Py_ssize_t worker, str reason, bint is_final):
        cdef uint32_t earlier = load_acquire(&self.records[worker].refusal)
        if is_final or earlier != REFUSED:
            reasons = self.note(worker).split("\n") if earlier == REFUSED else []
            self.write_note(worker, "\n".join(dict.fromkeys([*reasons, reason])))
            store_release(&self.records[worker].refusal, REFUSED if is_final else REFUSED_A_TRY)

    def take_refusal(self, Py_ssize_t worker, bint has_failed):
        """Returns why file calls were refused, or None. A mere try counts only if `has_failed`."""
        cdef ProcessRecord* record = self.records + worker
        cdef uint32_t refusal = load_acquire(&record.refusal)
        if refusal == NOT_REFUSED:
            return None
        reason = self.note(worker)
        record.note_size, record.refusal = 0, NOT_REFUSED
        return reason if has_failed or refusal == REFUSED else None

    def free_snapshot(self, Py_ssize_t number):
        store_release(&self.snapshot_records[number].is_wanted, False)

    def freed_snapshots(self):
        """As `snapshots`, for those that are freed and that no worker is waiting for."""
        cdef Py_ssize_t number, worker
        cdef ProcessRecord* record
        found = {number: pid for number, pid in self.snapshots().items()
                 if not load_acquire(&self.snapshot_records[number].is_wanted)}
        for worker in range(self.workers if found else 0):
            record = self.records + worker
            if record.source and record.started <= load_acquire(&record.retired):
                found.pop(record.source - 1, None)
        return found

    # Methods for any process.

    def tasks(self):
        """Returns {worker: task} for each running worker that is in a task of closing."""
        cdef Py_ssize_t worker
        return {worker: self.records[worker].task for worker in range(self.workers)
                if self.records[worker].task
                and self.records[worker].ended != self.records[worker].started}

    def is_leaving(self, Py_ssize_t worker):
        """Whether the worker's present process has been told to exit, alone or with all."""
        return self.stopping or is_retiring(self.records + worker)

    def is_paused(self, Py_ssize_t worker):
        return (load_acquire(&self.signals[worker].at_terminal) != 0
                or load_acquire(&self.signals[worker].undecided) != 0)

    def overran(self, Py_ssize_t worker):
        """Returns the limit in seconds that the worker overran, or 0, and the task it was in."""
        return self.records[worker].overran, self.records[worker].overran_in

    def stack(self, Py_ssize_t worker):
        """Returns (count, fatal, text) for the stacks that the worker has reported.

        `count` is how many there have been. `text` is the last stack, and `fatal` says whether a
        crash wrote it.
        """
        cdef signal_words* words = self.signals + worker
        stacks = load_acquire(&words.stacks)
        return stacks, words.fatal != 0, words.stack[:words.size].decode("utf-8", "replace")

    def status(self, Py_ssize_t worker):
        """Returns the worker's number of restarts, and its present process's pid and exit code.

        The pid is 0 until the process starts, and the exit code is None until it ends.
        """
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
    def close_bound(self):
        return self.header.close_bound

    @property
    def ticks(self):
        return load_acquire(&self.header.ticks)

    @property
    def swept(self):
        return load_acquire(&self.header.swept) != 0

    def write_note(self, Py_ssize_t writer, str text):
        """Leaves a text for the caller, such as the cause of a failure, that outlives its writer.

        `writer` is a worker's number, or `self.workers` for the keeper.
        """
        cdef bytes data = text.encode(errors="backslashreplace")[:NOTE_BYTES]
        memcpy(self.notes + writer * NOTE_BYTES, <char*>data, len(data))
        store_release(&self.records[writer].note_size, len(data))

    def note(self, Py_ssize_t writer):
        cdef Py_ssize_t size = load_acquire(&self.records[writer].note_size)
        return (self.notes + writer * NOTE_BYTES)[:size].decode("utf-8", "replace")
