"""A worker's loop: take a command, run the env, write the reply."""
import numpy as np
from gymnasium.error import ClosedEnvironmentError

from shmvec.errors import ResultError

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_Check
from libc.stdint cimport int32_t, uint32_t
from libc.string cimport memset

from shmvec.native.codec cimport Codec
from shmvec.native.control_block cimport (AUTORESETTING, CALL, CALLING, NOT_CALLED, RESET,
                                          RESETTING, STEP, STEPPING, WAITING, ControlBlock, Mailbox,
                                          Phase, QueueCounters, begin_message, end_message,
                                          open_message, prefetch_mailbox)
from shmvec.native.copies cimport copy_array
from shmvec.native.leaf cimport Leaf
from shmvec.native.message cimport (DICT_OF, NONE, TUPLE_OF, Cell, MessageWriter, after, body_of,
                                    unpack)
from shmvec.native.ownership cimport process_stamp
from shmvec.native.placement cimport spread_out
from shmvec.native.slots cimport SlotRing
from shmvec.native.stopwatch cimport stopwatch_start, stopwatch_stop
from shmvec.native.wait cimport (BELL_SEATS, bell_arrive, bell_wait, load_acquire, seat_of,
                                 store_release)

cnp.import_array()

cdef Leaf REWARD = Leaf("reward", np.float64, ())
cdef Leaf TERMINATED = Leaf("terminated", np.float64, ())
cdef Leaf TRUNCATED = Leaf("truncated", np.float64, ())


@cython.final
cdef class Output:
    """Where and how a worker's envs write. It is opened once the caller has seen their spaces."""

    def open(self, Codec codec, SlotRing ring, Autoreset autoreset, bint eager, reward_shape):
        self.reward = None if reward_shape is None else Leaf("reward", np.float32, reward_shape)
        self.no_reward = 0.0 if reward_shape is None else np.zeros(reward_shape)
        self.codec = codec
        self.ring = ring
        self.autoreset = autoreset
        self.eager = eager

    @property
    def is_open(self):
        return self.codec is not None


cdef class EnvHolder:
    """What the loop needs of an env. shmvec.worker.hosted_env has the rest."""

    def enter(self, Phase phase):
        """Shows the caller's timeouts what is going on. Returns the phase before."""
        previous = <Phase>self.phase[0]
        store_release(self.phase, phase)
        return previous


@cython.final
cdef class WorkerLoop:
    """`report(env, error, in_env, phase)` makes a failed command's reply.

    It is None in the caller's process, where the exception itself is kept.
    """

    def __init__(self, ControlBlock block not None, Py_ssize_t worker, dict holders,
                 Output output not None, dumps, report):
        self.block = block
        self.worker = worker
        self.counters = block.counters + worker
        self.stopping = &block.processes.header.stopping
        self.first_env = min(holders)
        self.holders = tuple([holders.get(env) for env in range(self.first_env, max(holders) + 1)])
        self.output = output
        self.report = report
        self.errors = {}
        self.writer = MessageWriter(dumps)
        self.keep = []
        self.process = process_stamp()
        self.home = self.process[0]
        self.current = -1
        for holder in holders.values():
            (<EnvHolder?>holder).phase = &self.counters.phase

    def serve(self):
        """Runs commands until the process table says to stop."""
        cdef bint woken
        store_release(&self.counters.phase, WAITING)
        while not load_acquire(self.stopping):
            self.drain()
            with nogil:
                woken = bell_wait(self.block.processes.worker_bells + self.worker // BELL_SEATS,
                                  seat_of(self.worker), lacking_commands, <void*>self,
                                  &self.patience, 1_000_000_000)
            PyErr_CheckSignals()
            if woken:
                spread_out(&self.placement, self.block.processes.cpus, self.block.processes.workers,
                           self.worker, &self.block.processes.header.no_move_until)

    cdef int drain(self) except -1:
        """Runs the commands that are queued now."""
        cdef uint32_t position = self.counters.finished
        cdef uint32_t posted = load_acquire(&self.counters.posted)
        cdef Py_ssize_t env
        while position != posted and not load_acquire(self.stopping):
            self.current = env = self.block.queue_entry(self.worker, position)[0]
            position += 1
            prefetch_mailboxes(self, position, posted)
            try:
                run_command(self, env)
            except BaseException as error:
                if is_stale(self) or (self.report is not None and isinstance(error, SystemExit)):
                    raise
                fail(self, env, error, position)
                if self.report is None and not isinstance(error, Exception):
                    raise  # the caller's Ctrl-C or sys.exit()
            else:
                finish(self, position, self.output.eager or position == posted)
        return 0


cdef int run_command(WorkerLoop self, Py_ssize_t env) except -1:
    cdef Mailbox* mailbox = self.block.mailbox(env)
    cdef EnvHolder holder = <EnvHolder>self.holders[env - self.first_env]
    cdef MessageWriter writer = self.writer
    cdef Leaf reward
    self.in_env = False
    mailbox.step_seconds = mailbox.reset_seconds = NOT_CALLED
    cdef const Cell* cell = open_message(self.block, mailbox, self.keep)
    if holder.renderer is not None and len(self.holders) > 1:
        make_context_current(holder.renderer)
    if mailbox.has_plan:
        call(self, unpack(cell), holder)
        mailbox.has_plan = False
        cell = after(cell)
    argument = unpack(cell)
    if mailbox.spilled:
        self.keep.clear()

    begin_message(mailbox, writer)
    mailbox.reward = 0
    mailbox.terminated = mailbox.truncated = False
    if mailbox.op == CALL:
        writer.put(call(self, argument, holder), "the result")
    else:
        # The reply is a vector reward if there is one, the info, and the packed leaves.
        if (reward := self.output.reward) is not None:
            memset(writer.add(NONE, 0, 0, reward.nbytes), 0, reward.nbytes)
        opened = writer.open(DICT_OF)
        if mailbox.op == STEP:
            step(self, holder, env, mailbox, argument)
        elif mailbox.op == RESET:
            reset(self, holder, mailbox, RESETTING, argument)
        writer.close(opened)
        write_observation(self, env, mailbox, holder.observation)
    mailbox.failed = False
    return end_message(self.block, mailbox, writer)


cdef int step(WorkerLoop self, EnvHolder holder, Py_ssize_t env, Mailbox* mailbox,
              action) except -1:
    """Both kinds of autoreset are here."""
    if mailbox.ended and self.output.autoreset == NEXT_STEP:
        return reset(self, holder, mailbox, AUTORESETTING, {})
    enter_env(self, STEPPING)
    stopwatch_start(&holder.steps)
    result = holder.target.step(action)
    leave_env(self)
    if holder.target is holder.env:
        mailbox.step_seconds = stopwatch_stop(&holder.steps)
    holder.observation, reward, terminated, truncated, info = checked(
        result, 5, "step() must return (observation, reward, terminated, truncated, info)")
    mailbox.terminated = terminated is not False and TERMINATED.as_flag(terminated)
    mailbox.truncated = truncated is not False and TRUNCATED.as_flag(truncated)
    mailbox.ended = mailbox.terminated or mailbox.truncated
    if self.output.reward is None:
        mailbox.reward = as_reward(reward)
    else:
        copy_array(body_of(<Cell*>self.writer.start), self.output.reward.conform(reward), False)
    if not (mailbox.ended and self.output.autoreset == SAME_STEP):
        return self.writer.put_entries(info, "info")

    # Both are checked and packed before the reset, which may reuse their memory.
    self.output.codec.write_row(self.output.ring.address(mailbox.slot), env, holder.observation, [])
    self.writer.put("final_obs", "info")
    self.writer.put(holder.observation, "observation")
    self.writer.put("final_info", "info")
    opened = self.writer.open(DICT_OF)
    self.writer.put_entries(info, "info")
    self.writer.close(opened)
    return reset(self, holder, mailbox, AUTORESETTING, {})


cdef int reset(WorkerLoop self, EnvHolder holder, Mailbox* mailbox, Phase phase,
               dict keywords) except -1:
    if self.output.on_seed is not None and (seed := keywords.get("seed")) is not None:
        self.output.on_seed(seed)
    enter_env(self, phase)
    stopwatch_start(&holder.resets)
    result = holder.target.reset(**keywords)
    leave_env(self)
    mailbox.reset_seconds = stopwatch_stop(&holder.resets)
    mailbox.ended = False
    holder.observation, info = checked(result, 2, "reset() must return (observation, info)")
    return self.writer.put_entries(info, "info")


cdef inline int make_context_current(renderer) except -1:
    """Gymnasium's MuJoCo renderer draws into whichever OpenGL context is current.

    In a worker with several envs that would be a neighbour's, or none once that one is closed.
    """
    if (viewer := getattr(renderer, "viewer", None)) is not None:
        viewer.make_context_current()
    return 0


cdef call(WorkerLoop self, function, EnvHolder holder):
    enter_env(self, CALLING)
    result = function(holder)
    leave_env(self)
    return result


cdef int write_observation(WorkerLoop self, Py_ssize_t env, Mailbox* mailbox, value) except -1:
    cdef Codec codec = self.output.codec
    cdef list packed = [] if codec.packed_paths else None
    codec.write_row(self.output.ring.address(mailbox.slot), env, value, packed)
    if packed is not None:
        opened = self.writer.open(TUPLE_OF)
        for leaf, path in zip(packed, codec.packed_paths):
            self.writer.put(leaf, path)
        self.writer.close(opened)
    if mailbox.backup:
        codec.write_row(self.output.ring.address(mailbox.backup), env, value, packed)
    return 0


cdef inline void finish(WorkerLoop self, uint32_t position, bint publish) noexcept:
    cdef int32_t replies
    self.current = -1
    store_release(&self.counters.phase, WAITING)
    store_release(&self.counters.finished, position)
    if publish:
        replies = position - self.counters.published
        store_release(&self.counters.published, position)
        bell_arrive(&self.block.processes.caller_bell, replies)


cdef int fail(WorkerLoop self, Py_ssize_t env, error, uint32_t position) except -1:
    """In the caller it runs no Python code, so a second Ctrl-C cannot make a command run twice."""
    cdef Mailbox* mailbox = self.block.mailbox(env)
    cdef bint in_env = self.in_env and not isinstance(error, ResultError)
    mailbox.failed = True
    if self.report is None:
        self.errors[env] = error, in_env, self.counters.phase
    else:
        begin_message(mailbox, self.writer)
        self.writer.put(self.report(env, error, in_env, self.counters.phase), "the error")
        end_message(self.block, mailbox, self.writer)
    finish(self, position, True)
    self.block.processes.raise_alarm()
    return 0


cdef inline void enter_env(WorkerLoop self, Phase phase) noexcept:
    store_release(&self.counters.phase, phase)
    self.in_env = True


cdef inline int leave_env(WorkerLoop self) except -1:
    self.in_env = False
    if is_stale(self):
        raise ClosedEnvironmentError("the envs were closed during a call, or are another process's")
    return 0


cdef inline bint is_stale(WorkerLoop self) noexcept:
    """Whether this is a child process that the env has made, or the envs have been closed."""
    return self.process[0] != self.home or self.closed


cdef int32_t lacking_commands(void* loop) noexcept nogil:
    cdef QueueCounters* counters = (<WorkerLoop>loop).counters
    return (load_acquire(&counters.posted) == counters.finished
            and not load_acquire((<WorkerLoop>loop).stopping))


cdef inline void prefetch_mailboxes(WorkerLoop self, uint32_t position, uint32_t posted) noexcept:
    cdef uint32_t ahead
    for ahead in range(min(posted - position, 3)):
        prefetch_mailbox(
            self.block.mailbox(self.block.queue_entry(self.worker, position + ahead)[0]))


cdef inline tuple checked(result, Py_ssize_t length, str rule):
    if not isinstance(result, (tuple, list)):
        raise ValueError(f"{rule}, not a {type(result).__name__}")
    if len(result) != length:
        raise ValueError(f"{rule}, not {len(result)} values")
    return tuple(result)


cdef inline double as_reward(value) except? -1:
    if PyFloat_Check(value):
        return PyFloat_AS_DOUBLE(value)
    try:
        return REWARD.as_number(value)
    except ValueError as error:
        if not hasattr(value, "__len__") or not (shape := np.shape(np.array(value, object))):
            raise
        raise ValueError(f"{error}; ShmVectorEnv and AsyncPool take vector rewards with "
                         f"reward_shape={shape}") from None
