"""The caller's side of the board: sends commands to any envs and waits for any number of replies.

An env has at most one command out. Python code only runs here before anything is sent, so Ctrl-C
cannot leave a batch half sent.
"""
cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int32_t, int64_t, uint32_t

from shmvec.native.actions cimport ActionSplitter
from shmvec.native.control_block cimport ERRAND, STEP, Board, Mailbox, Op
from shmvec.native.slots cimport FIRST_BACKUP, SlotRing
from shmvec.native.message cimport MessageWriter, unpack
from shmvec.native.placement cimport note_cpu
from shmvec.native.worker_loop cimport Stepper
from shmvec.native.wait cimport (BELL_SEATS, bell_ring, bell_wait, load_acquire, now_ns, seat_of,
                                 store_release)

cdef enum:
    PATROL_NS = 25_000_000  # how often a wait returns, so that timeouts and liveness are checked


@cython.final
cdef class Dispatcher:
    def __init__(self, Board board not None, shares, Stepper local, concurrency, dumps):
        self.board = board
        self.desks = board.desks
        self.alarms = &board.header.alarms
        self.envs = board.envs
        self.workers = board.workers
        self.local = local
        self.concurrency = min(concurrency or self.workers, self.workers)
        self.writer = MessageWriter(dumps)
        self.prefaces = {}
        self.tickets = <Ticket*>PyMem_Calloc(self.envs + 1, sizeof(Ticket))
        self.tallies = <Tally*>PyMem_Calloc(self.workers, sizeof(Tally))
        if self.tickets == NULL or self.tallies == NULL:
            raise MemoryError()
        self.tickets[self.envs].previous = self.tickets[self.envs].next = self.envs
        for worker, share in enumerate(shares):
            for env in share:
                self.tickets[<Py_ssize_t>env].worker = worker

    def __dealloc__(self):
        PyMem_Free(self.tickets)
        PyMem_Free(self.tallies)

    def attach(self, ActionSplitter splitter, SlotRing ring, bint keep_spares, bint refuse_ended):
        self.splitter = splitter
        self.ring = ring
        self.keep_spares = keep_spares
        self.refuse_ended = refuse_ended

    cpdef send_steps(self, actions, list envs=None):
        """Sends a batch of actions to `envs`, or to all. On an error, nothing is sent."""
        cdef Py_ssize_t row, env, count = self.envs if envs is None else len(envs)
        check_idle(self, envs)
        self.splitter.load(actions, count, envs)
        for row in range(count):
            env = row if envs is None else envs[row]
            if self.refuse_ended and self.tickets[env].ended:
                raise AssertionError(f"env {env} has ended and autoreset is disabled: reset it")
            begin_command(self, env, STEP)
            self.splitter.put_row(self.writer, row)
            self.board.end_message(env, self.writer)
        self.splitter.columns = None
        post(self, envs)

    def send(self, dict commands):
        """Sends {env: (op, argument)}. On an error, nothing is sent."""
        cdef list envs = list(commands)
        check_idle(self, envs)
        for env, (op, argument) in commands.items():
            begin_command(self, env, op)
            self.writer.put(argument, f"env {env}: the {'action' if op == STEP else 'argument'}")
            self.board.end_message(env, self.writer)
        post(self, envs)

    cpdef bint wait(self, Py_ssize_t count, double seconds) except -1:
        """Whether `count` envs are ready. False also means that supervision is due."""
        cdef int64_t now = now_ns(), deadline = self.next_patrol
        if seconds * 1e9 < deadline - now:
            deadline = now + <int64_t>(seconds * 1e9)
        while True:
            if self.local is not None:
                self.local.drain()
            self.wanted = count - self.ready
            if self.concurrency < self.workers:
                self.wanted = min(self.wanted, smallest_backlog(self))
            if lacking_replies(<void*>self) > 0:  # dropping the GIL for no time starves threads
                with nogil:
                    bell_wait(&self.board.caller_bell, 1, lacking_replies, <void*>self,
                              &self.patience, deadline - now)
            harvest(self)
            now = now_ns()
            if self.failed or now >= self.next_patrol or load_acquire(
                    self.alarms) != self.alarms_seen:
                return False
            if self.ready >= count:
                return True
            PyErr_CheckSignals()
            if now >= deadline:
                return False

    def patrol(self):
        """Starts a round of supervision. Returns the envs whose command has failed."""
        cdef Py_ssize_t env
        self.alarms_seen = load_acquire(self.alarms)
        self.next_patrol = now_ns() + PATROL_NS
        harvest(self)
        if not self.failed:
            return []
        return [env for env in range(self.envs) if self.tickets[env].state == FAILED]

    cpdef Py_ssize_t outstanding(self) noexcept:
        """How many envs have a command whose reply has not been taken."""
        return self.busy + self.ready + self.failed

    def ready_envs(self, Py_ssize_t count):
        """The first `count` envs that are ready, in order of arrival."""
        cdef list envs = []
        cdef Py_ssize_t env = self.tickets[self.envs].next
        while env != self.envs and len(envs) < count:
            envs.append(env)
            env = self.tickets[env].next
        return envs

    def pending_op(self, Py_ssize_t env):
        """The command whose reply has not been taken yet, or None."""
        if self.tickets[env].state == IDLE:
            return None
        return <Op>self.tickets[env].op

    def is_ready(self, Py_ssize_t env):
        return self.tickets[env].state == READY

    def has_failed(self, Py_ssize_t env):
        return self.tickets[env].state == FAILED

    def take_value(self, Py_ssize_t env):
        """The reply to an errand or to a failed command."""
        cdef list keep = []
        self.release(env)
        return unpack(self.board.open_message(env, keep))

    def drop_ready(self):
        while self.ready:
            self.release(self.tickets[self.envs].next)

    def abandon(self, Py_ssize_t worker, share):
        """Forgets every command and reply of a worker that has ended."""
        for env in share:
            self.release(env)
        self.board.clear_queue(worker)
        self.tallies[worker] = Tally(0, 0, 0)
        ring_workers(self)

    cdef void release(self, Py_ssize_t env) noexcept:
        cdef Ticket* ticket = self.tickets + env
        if ticket.state == READY:
            self.tickets[ticket.previous].next = ticket.next
            self.tickets[ticket.next].previous = ticket.previous
            self.ready -= 1
        elif ticket.state == BUSY:
            self.busy -= 1
        elif ticket.state == FAILED:
            self.failed -= 1
        ticket.state = IDLE


cdef int check_idle(Dispatcher self, list envs) except -1:
    if self.board.header.outgrown and not self.outstanding():
        self.board.compact_spill()
    if envs is None:
        if self.outstanding():
            raise RuntimeError("some envs are still busy")
        return 0
    for env in envs:
        if not 0 <= env < self.envs:
            raise ValueError(f"there is no env {env}: the ids are 0 to {self.envs - 1}")
        if self.tickets[<Py_ssize_t>env].state != IDLE:
            raise ValueError(f"env {env} is busy: its last result has not been received")
    if len(set(envs)) != len(envs):
        raise ValueError(f"env {next(e for e in envs if envs.count(e) > 1)} is named twice")
    return 0


cdef inline int begin_command(Dispatcher self, Py_ssize_t env, Op op) except -1:
    cdef Mailbox* mailbox = self.board.mailbox(env)
    mailbox.op = op
    mailbox.prefaced = len(self.prefaces) != 0 and env in self.prefaces
    self.board.begin_message(env, self.writer)
    if mailbox.prefaced:
        self.writer.put(self.prefaces[env], f"env {env}: the factory")
    return 0


cdef int post(Dispatcher self, list envs) except -1:
    """Hands the filled mailboxes over."""
    cdef Py_ssize_t row, env, count = self.envs if envs is None else len(envs)
    cdef Mailbox* mailbox
    cdef Ticket* ticket
    cdef uint32_t* entry
    if self.ring is not None and not self.outstanding():
        self.slot = self.ring.choose()
    for row in range(count):
        env = row if envs is None else envs[row]
        mailbox, ticket = self.board.mailbox(env), self.tickets + env
        mailbox.slot = self.slot
        mailbox.spare = FIRST_BACKUP + (ticket.spare == FIRST_BACKUP) if self.keep_spares else 0
        if mailbox.prefaced:
            del self.prefaces[env]
        ticket.op = mailbox.op
        ticket.state = BUSY
        entry = self.board.queue_entry(ticket.worker, self.tallies[ticket.worker].queued)
        if entry[0] != env:  # in lockstep it rarely differs, and the worker keeps the cache line
            entry[0] = env
        self.tallies[ticket.worker].queued += 1
    self.busy += count
    if self.local is None:  # or the caller is a worker like the others
        note_cpu(self.board.cpus)
    ring_workers(self)
    return 0


cdef void ring_workers(Dispatcher self) noexcept:
    """Shows the workers their new commands, as far as the limit on concurrency allows.

    The caller does the limiting because a worker could die holding a semaphore.
    """
    cdef Py_ssize_t worker, room = self.concurrency
    cdef uint32_t seats = 0
    cdef Tally* tally
    if self.concurrency < self.workers:
        for worker in range(self.workers):
            room -= self.tallies[worker].posted != self.tallies[worker].harvested
    for worker in range(self.workers):
        tally = self.tallies + worker
        if tally.posted != tally.queued and (room > 0 or self.tickets[
                self.board.queue_entry(worker, tally.posted)[0]].op == ERRAND):
            room -= 1
            tally.posted = tally.queued
            store_release(&self.desks[worker].posted, tally.posted)
            seats |= seat_of(worker)
        if seats and (worker + 1 == self.workers or (worker + 1) % BELL_SEATS == 0):
            bell_ring(self.board.worker_bells + worker // BELL_SEATS, seats)
            seats = 0


cdef int32_t smallest_backlog(Dispatcher self) noexcept:
    """After this many replies a worker may be done, and the next can start."""
    cdef int32_t backlog, smallest = self.envs
    cdef Py_ssize_t worker
    for worker in range(self.workers):
        backlog = self.tallies[worker].posted - self.tallies[worker].harvested
        if backlog:
            smallest = min(smallest, backlog)
    return smallest


cdef int32_t lacking_replies(void* context) noexcept nogil:
    cdef Tally* tallies = (<Dispatcher>context).tallies
    cdef int32_t lacking = (<Dispatcher>context).wanted
    cdef Py_ssize_t worker
    if load_acquire((<Dispatcher>context).alarms) != (<Dispatcher>context).alarms_seen:
        return 0
    for worker in range((<Dispatcher>context).workers):
        if tallies[worker].posted != tallies[worker].harvested:
            lacking -= <int32_t>(load_acquire(&(<Dispatcher>context).desks[worker].published)
                                 - tallies[worker].harvested)
    return lacking


cdef void harvest(Dispatcher self) noexcept:
    """Takes back the mailboxes that hold a reply."""
    cdef Ticket* head = self.tickets + self.envs
    cdef Py_ssize_t worker, env
    cdef uint32_t published
    cdef Tally* tally
    for worker in range(self.workers):
        tally = self.tallies + worker
        if tally.posted == tally.harvested:
            continue
        published = load_acquire(&self.desks[worker].published)
        while tally.harvested != published:
            env = self.board.queue_entry(worker, tally.harvested)[0]
            tally.harvested += 1
            self.busy -= 1
            if self.board.mailbox(env).failed:
                self.tickets[env].state = FAILED
                self.failed += 1
                continue
            self.tickets[env].state = READY
            self.tickets[env].previous, self.tickets[env].next = head.previous, self.envs
            self.tickets[head.previous].next = env
            head.previous = env
            self.ready += 1
    if self.concurrency < self.workers:
        ring_workers(self)
