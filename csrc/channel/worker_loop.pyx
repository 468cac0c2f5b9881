"""A worker's loop: take a command, run the env, write the reply."""
import numpy as np

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_Check
from libc.stdint cimport int32_t, uint32_t

from shmvec.native.control_block cimport (AUTORESETTING, BUILDING, ERRAND, RESET, RESETTING, RUNNING_ERRAND,
                                  STEP, STEPPING, WAITING, Board, Mailbox, Phase)
from shmvec.native.codec cimport Codec
from shmvec.native.leaf cimport Leaf
from shmvec.native.slots cimport SlotRing
from shmvec.native.message cimport DICT_OF, TUPLE_OF, Cell, MessageWriter, after, unpack
from shmvec.native.placement cimport spread_out
from shmvec.native.wait cimport (BELL_SEATS, bell_arrive, bell_wait, load_acquire, seat_of,
                                 store_release)


cdef extern from *:
    void prefetch "__builtin_prefetch"(void* address, int for_writing)

cnp.import_array()

cdef Leaf REWARD = Leaf("reward", np.float64, ())
cdef Leaf TERMINATED = Leaf("terminated", np.float64, ())
cdef Leaf TRUNCATED = Leaf("truncated", np.float64, ())
cdef object NUMPY_TRUE = np.True_, NUMPY_FALSE = np.False_
cdef tuple REAL_SCALARS = (np.floating, int, np.integer)


@cython.final
cdef class Seat:
    """What the loop knows about one env."""
    cdef object env
    cdef object observation  # the last one, for masked resets
    cdef bint ended


@cython.final
cdef class Stepper:
    """`host` builds the envs, runs errands and describes failures: see shmvec.worker.hosted_env."""

    def __init__(self, Board board not None, Py_ssize_t worker, envs, host, dumps):
        self.board = board
        self.worker = worker
        self.desk = board.desks + worker
        self.stopping = &board.header.stopping
        self.host = host
        self.first_env = envs.start
        self.seats = [Seat() for _ in envs]
        self.writer = MessageWriter(dumps)
        self.keep = []
        self.current = -1

    def attach(self, Codec codec, SlotRing ring, Autoreset autoreset, bint eager):
        self.codec = codec
        self.ring = ring
        self.autoreset = autoreset
        self.eager = eager

    def seat(self, Py_ssize_t index, env, observation):
        """Puts `env` in the place of env number `index`."""
        cdef Seat seat = Seat()
        seat.env = env
        seat.observation = observation
        self.seats[index - self.first_env] = seat

    def unwrap(self, Py_ssize_t index, env):
        """Steps `env` directly from now on, in the middle of its episode."""
        (<Seat>self.seats[index - self.first_env]).env = env

    def serve(self, double seconds):
        """Runs commands until told to stop, or until a sleep of up to `seconds` brings none."""
        cdef bint woken = True
        store_release(&self.desk.phase, WAITING)
        while woken and not load_acquire(self.stopping):
            self.drain()
            with nogil:
                woken = bell_wait(self.board.worker_bells + self.worker // BELL_SEATS,
                                  seat_of(self.worker), lacking_commands, <void*>self,
                                  &self.patience, <long long>(seconds * 1e9))
            PyErr_CheckSignals()
            if woken:
                spread_out(self.board.cpus, self.board.workers, self.worker, &self.next_move)

    cdef int drain(self) except -1:
        """Runs the commands that are queued now."""
        cdef uint32_t position = self.desk.finished, posted = load_acquire(&self.desk.posted)
        cdef Py_ssize_t index
        while position != posted and not load_acquire(self.stopping):
            self.current = index = self.board.queue_entry(self.worker, position)[0]
            position += 1
            prefetch_mailboxes(self, position, posted)
            try:
                run_command(self, index)
            except BaseException as error:
                fail(self, index, error, position)
            else:
                finish(self, position, self.eager or position == posted)
        return 0


cdef int32_t lacking_commands(void* stepper) noexcept nogil:
    return (load_acquire(&(<Stepper>stepper).desk.posted) == (<Stepper>stepper).desk.finished
            and not load_acquire((<Stepper>stepper).stopping))


cdef inline void prefetch_mailboxes(Stepper self, uint32_t position, uint32_t posted) noexcept:
    """They are in the caller's cache, and fetching one takes as long as a cheap step."""
    cdef uint32_t ahead
    for ahead in range(min(posted - position, 3)):
        prefetch(self.board.mailbox(self.board.queue_entry(self.worker, position + ahead)[0]), 1)


cdef inline void finish(Stepper self, uint32_t position, bint publish) noexcept:
    cdef int32_t replies
    self.current = -1
    store_release(&self.desk.phase, WAITING)
    store_release(&self.desk.finished, position)
    if publish:
        replies = position - self.desk.published
        store_release(&self.desk.published, position)
        bell_arrive(&self.board.caller_bell, replies)


cdef inline void enter_env(Stepper self, Phase phase) noexcept:
    store_release(&self.desk.phase, phase)
    self.in_env = True


cdef int fail(Stepper self, Py_ssize_t index, error, uint32_t position) except -1:
    self.board.mailbox(index).failed = True
    self.board.begin_message(index, self.writer)
    self.writer.put(self.host.report(index, error, self.in_env), "the error")
    self.board.end_message(index, self.writer)
    finish(self, position, True)
    self.board.raise_alarm()
    self.host.reported(error)
    return 0


cdef int run_command(Stepper self, Py_ssize_t index) except -1:
    cdef Mailbox* mailbox = self.board.mailbox(index)
    self.in_env = False
    cdef const Cell* cell = self.board.open_message(index, self.keep)
    if mailbox.prefaced:
        enter_env(self, BUILDING)
        self.host.run(index, unpack(cell))
        self.in_env = False
        cell = after(cell)
    argument = unpack(cell)
    if mailbox.spilled:
        self.keep.clear()

    cdef Seat seat = <Seat>self.seats[index - self.first_env]
    cdef MessageWriter writer = self.writer
    self.board.begin_message(index, writer)
    mailbox.reward = 0
    mailbox.terminated = mailbox.truncated = False
    if mailbox.op == ERRAND:
        enter_env(self, RUNNING_ERRAND)
        result = self.host.run(index, argument)
        self.in_env = False
        writer.put(result, "the result")
    else:
        # The reply is the info, then the observation's packed leaves.
        opened = writer.open(DICT_OF)
        if mailbox.op == RESET:
            enter_env(self, RESETTING)
            take_reset(self, seat, seat.env.reset(**argument))
        elif mailbox.op == STEP and seat.ended and self.autoreset == NEXT_STEP:
            enter_env(self, AUTORESETTING)
            take_reset(self, seat, seat.env.reset())
        elif mailbox.op == STEP:
            step(self, seat, index, mailbox, argument)
        writer.close(opened)
        write_observation(self, index, mailbox, seat.observation)
    mailbox.failed = False
    return self.board.end_message(index, writer)


cdef int take_reset(Stepper self, Seat seat, result) except -1:
    self.in_env = False
    seat.ended = False
    seat.observation, info = checked(result, 2, "reset() must return (observation, info)")
    return self.writer.put_entries(info, "info")


cdef int step(Stepper self, Seat seat, Py_ssize_t index, Mailbox* mailbox, action) except -1:
    enter_env(self, STEPPING)
    result = seat.env.step(action)
    self.in_env = False
    seat.observation, reward, terminated, truncated, info = checked(
        result, 5, "step() must return (observation, reward, terminated, truncated, info)")
    mailbox.terminated = as_flag(terminated, TERMINATED)
    mailbox.truncated = as_flag(truncated, TRUNCATED)
    seat.ended = mailbox.terminated or mailbox.truncated
    mailbox.reward = as_reward(reward)
    if not (seat.ended and self.autoreset == SAME_STEP):
        return self.writer.put_entries(info, "info")

    # Both are checked and packed before the reset, which may reuse their memory.
    self.codec.write_row(self.ring.address(mailbox.slot), index, seat.observation, [])
    self.writer.put("final_obs", "info")
    self.writer.put(seat.observation, "observation")
    self.writer.put("final_info", "info")
    opened = self.writer.open(DICT_OF)
    self.writer.put_entries(info, "info")
    self.writer.close(opened)
    enter_env(self, AUTORESETTING)
    return take_reset(self, seat, seat.env.reset())


cdef int write_observation(Stepper self, Py_ssize_t index, Mailbox* mailbox, value) except -1:
    cdef list packed = [] if self.codec.packed_paths else None
    self.codec.write_row(self.ring.address(mailbox.slot), index, value, packed)
    if packed is not None:
        opened = self.writer.open(TUPLE_OF)
        for leaf, path in zip(packed, self.codec.packed_paths):
            self.writer.put(leaf, path)
        self.writer.close(opened)
    if mailbox.spare:
        self.codec.write_row(self.ring.address(mailbox.spare), index, value, packed)
    return 0


cdef inline tuple checked(result, Py_ssize_t length, str rule):
    if not isinstance(result, (tuple, list)):
        raise ValueError(f"{rule}, not a {type(result).__name__}")
    if len(result) != length:
        raise ValueError(f"{rule}, not {len(result)} values")
    return tuple(result)


cdef inline double as_reward(value) except? -1:
    if PyFloat_Check(value):
        return PyFloat_AS_DOUBLE(value)
    if isinstance(value, REAL_SCALARS):
        return value
    return REWARD.conform(value).item()


cdef inline bint as_flag(value, Leaf leaf) except -1:
    if value is False or value is NUMPY_FALSE:
        return False
    return value is True or value is NUMPY_TRUE or leaf.conform(value).item() != 0
