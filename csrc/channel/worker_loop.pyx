"""A worker's loop: take a command, run the env, write the reply."""
import numpy as np
from gymnasium.error import ClosedEnvironmentError

from shmvec.errors import OLD_STYLE, ResultError, SnapshotError

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_Check
from libc.stdint cimport int32_t, uint32_t
from libc.string cimport memcmp, memset

from shmvec.native.codec cimport Codec
from shmvec.native.control_block cimport (AUTORESETTING, CALL, CALLING, ENDING, ERROR, IN_AREA,
                                          LOST, NO_LEAD, NOT_CALLED, PLAN, PREPARE, REPEAT, RESET,
                                          RESETTING, RESULT, STEP, STEPPING, WAITING, AreaHeader,
                                          ControlBlock, Mailbox, Phase, QueueCounters,
                                          begin_message, end_message, open_message,
                                          prefetch_mailbox)
from shmvec.native.copies cimport copy_array
from shmvec.native.leaf cimport Leaf
from shmvec.native.message cimport (DICT_OF, NONE, TUPLE_OF, Cell, MessageWriter, after, copy_of,
                                    unpack)
from shmvec.native.ownership cimport process_stamp
from shmvec.native.placement cimport spread_out
from shmvec.native.process_table cimport is_retiring
from shmvec.native.slots cimport SlotRing
from shmvec.native.spans cimport Span
from shmvec.native.stopwatch cimport stopwatch_start, stopwatch_stop
from shmvec.native.wait cimport (BELL_SEATS, bell_arrive, bell_wait, load_acquire, seat_of,
                                 store_release)

cnp.import_array()

cdef extern from "compiler.h":
    """
    static THREAD_LOCAL Py_ssize_t env_of_thread = -1;  /* the env whose code this thread runs */
    """
    Py_ssize_t env_of_thread

cdef enum:
    KEPT_AREAS = 3

cdef Leaf REWARD = Leaf("reward", np.float64, ())
cdef Leaf TERMINATED = Leaf("terminated", np.float64, ())
cdef Leaf TRUNCATED = Leaf("truncated", np.float64, ())


@cython.final
cdef class Output:
    """Where and how a worker writes its envs' results.

    `open` is called once the caller has seen the envs' spaces, and has sized the slots.
    """

    def open(self, layout, bint stream, SlotRing ring, Autoreset autoreset, bint eager,
             reward_shape, bint has_spares, dict spans):
        if reward_shape is not None and spans is None:
            self.reward = Leaf("reward", np.float32, reward_shape)
        self.spans, self.is_plain = spans, spans is None and not layout.packed_paths
        self.has_spares = has_spares
        self.codec = Codec(layout, stream)
        self.layout, self.areas = layout, {}
        self.ring = ring
        self.autoreset = autoreset
        self.eager = eager

    def check(self, observation):
        """Raises ValueError if the observation does not fit its space."""
        cdef Codec codec = Codec(self.layout.resized(1))
        cdef bytearray row = bytearray(codec.nbytes)
        codec.write_row(row, 0, observation, [])

    @property
    def is_open(self):
        return self.codec is not None


cdef class EnvHolder:
    """The part of a hosted env that the loop uses.

    The subclass in shmvec.worker.hosted_env has the rest, including the method `built`, which the
    loop calls to get an env that has yet to be built.
    """

    def enter(self, Phase phase):
        """Sets the worker's phase, which the caller's timeouts go by. Returns the previous one."""
        previous = <Phase>self.phase[0]
        store_release(self.phase, phase)
        return previous


@cython.final
cdef class WorkerLoop:
    """Runs the commands in one worker's queue. `holders` has the worker's EnvHolders, by env.

    `report(error)` returns an exception in a form that can always be sent. `report` is None if the
    loop runs in the caller's process, where the exception itself is kept.
    """

    def __init__(self, ControlBlock block not None, Py_ssize_t worker, dict holders,
                 Output output not None, dumps, report):
        self.block = block
        self.worker = worker
        self.counters = block.counters + worker
        self.stopping = &block.processes.header.stopping
        self.record = block.processes.records + worker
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
        """Runs commands until the process table says to stop, or to retire."""
        cdef bint woken
        store_release(&self.counters.phase, WAITING)
        while not is_leaving(self):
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
        # This check must follow the load of `posted`, which may already count commands that are
        # meant for this worker's next process.
        if is_retiring(self.record):
            return 0
        self.running = &env_of_thread  # finding a thread's own variable costs a call each time
        cdef Py_ssize_t env, outer = self.running[0]  # an env may hold a vector env of its own
        while position != posted and not load_acquire(self.stopping):
            self.current = self.running[0] = env = self.block.queue_entry(self.worker, position)[0]
            position += 1
            prefetch_mailboxes(self, position, posted)
            try:
                run_command(self, env)
            except BaseException as error:
                self.running[0] = outer
                if is_stale(self) or (self.report is not None and isinstance(error, SystemExit)):
                    raise
                fail(self, env, error, position)
                if self.report is None and not isinstance(error, Exception):
                    raise  # the caller's Ctrl-C or sys.exit()
            else:
                finish(self, position, self.output.eager or position == posted
                       or is_urgent(self, self.block.mailbox(env)))
        self.running[0] = outer
        return 0


def running_env():
    """Returns the env whose code this thread is running, or -1."""
    return env_of_thread


def set_running_env(Py_ssize_t env):
    global env_of_thread
    env_of_thread = env


cdef int run_command(WorkerLoop self, Py_ssize_t env) except -1:
    cdef Mailbox* mailbox = self.block.mailbox(env)
    cdef EnvHolder holder = <EnvHolder>self.holders[env - self.first_env]
    self.in_env = False
    mailbox.step_seconds = mailbox.reset_seconds = NOT_CALLED
    cdef const Cell* cell = open_message(self.block, mailbox, self.keep)
    plan = None
    if mailbox.lead == PLAN:
        plan = unpack(cell)
        call(self, plan, holder)
        mailbox.lead = NO_LEAD
        cell = after(cell)
    argument = unpack(cell)
    if mailbox.spilled:
        self.keep.clear()

    begin_message(self.block, mailbox, self.writer)
    mailbox.kind = RESULT
    mailbox.reward = 0
    mailbox.terminated = mailbox.truncated = False
    if mailbox.op == STEP and not (mailbox.ended and is_only_a_reset(self, plan)):
        answer_step(self, holder, env, mailbox, argument, plan)
    elif mailbox.op == CALL:
        self.writer.put(call(self, argument, holder), "the result")
    elif mailbox.op == PREPARE:
        prepare(self, holder, mailbox, RESETTING if argument else AUTORESETTING, plan)
    else:
        answer_reset(self, holder, env, mailbox, argument, plan)
    return end_message(self.block, mailbox, self.writer)


# Autoreset. What follows an episode's end is decided in the next three functions, for restarted
# envs and for spares too: both get the episode's last step in their plan.

cdef inline bint is_only_a_reset(WorkerLoop self, plan) except -1:
    """Whether a step of an env whose episode has ended only starts the next episode."""
    if self.output.autoreset == SAME_STEP:  # then the step that ended it has been dropped
        return plan is None or plan.step is None
    return self.output.autoreset == NEXT_STEP


cdef int answer_step(WorkerLoop self, EnvHolder holder, Py_ssize_t env, Mailbox* mailbox, action,
                     plan) except -1:
    cdef MessageWriter writer = self.writer
    cdef tuple result
    cdef Py_ssize_t opened
    cdef bint is_own = True  # whether this command has ended the episode, and not an earlier one
    if plan is None or plan.step is None:
        result = step(self, holder, mailbox, action)
    else:
        result, mailbox.kind, is_own = plan.step, LOST if plan.lost else RESULT, plan.is_stand_in
    if self.output.spans is not None:
        return answer_batch_step(self, holder, env, mailbox, result, plan)
    holder.observation, reward, terminated, truncated, info = result
    mailbox.terminated = terminated is not False and TERMINATED.as_flag(terminated)
    mailbox.truncated = truncated is not False and TRUNCATED.as_flag(truncated)
    mailbox.ended = mailbox.terminated or mailbox.truncated
    rewards = None
    if self.output.reward is None:
        mailbox.reward = as_reward(reward)
    else:
        rewards = self.output.reward.conform(reward)
    if not (mailbox.ended and self.output.autoreset == SAME_STEP):
        opened = open_info(self, rewards)
        writer.put_entries(info, "info")
        holder.info = info
        return close_info(self, env, mailbox, opened, holder.observation)

    # The step's results are checked and packed before the reset, which may reuse their memory.
    write_row(self, mailbox, holder.observation, [])
    if is_own and self.output.has_spares:
        return keep_ending(self, mailbox, holder.observation, rewards, info)
    if mailbox.step_seconds != NOT_CALLED:
        keep_ending(self, mailbox, holder.observation, rewards, info)
    opened = open_info(self, rewards)
    writer.put("final_obs", "info")
    writer.put(holder.observation, "observation")
    writer.put("final_info", "info")
    put_info(writer, info)
    holder.observation, info = autoreset(self, holder, mailbox, plan)
    writer.put_entries(info, "info")
    close_info(self, env, mailbox, opened, holder.observation)
    holder.info = copy_of(<Cell*>(writer.start + opened) - 1)
    return 0


cdef int answer_batch_step(WorkerLoop self, EnvHolder holder, Py_ssize_t env, Mailbox* mailbox,
                           tuple result, plan) except -1:
    """A batched env resets its own rows. It only ends as a whole, in a step that a restart lost."""
    cdef Span span = self.output.spans[env]
    holder.observation, rewards, terminations, truncations, info = result
    if mailbox.kind == RESULT:
        mailbox.endings = span.put_step(self.writer, rewards, terminations, truncations)
    else:
        span.put_lost_step(self.writer)
        mailbox.ended = mailbox.truncated = True
        if self.output.autoreset == SAME_STEP:
            holder.observation, info = autoreset(self, holder, mailbox, plan)
            info = holder.env.with_endings(info, result[0])
    opened = open_info(self, None)
    self.writer.put_entries(info, "info")
    holder.info = info
    return close_info(self, env, mailbox, opened, holder.observation)


cdef int answer_reset(WorkerLoop self, EnvHolder holder, Py_ssize_t env, Mailbox* mailbox, argument,
                      plan) except -1:
    """Answers a RESET, a REPEAT, or a STEP that is only a reset."""
    if mailbox.op == REPEAT:
        info = (holder.info if argument else None) or {}
        info = unpack(<Cell*><char*>info) if type(info) is bytes else info
    else:
        holder.observation, info = (
            reset(self, holder, mailbox, RESETTING, argument, plan) if mailbox.op == RESET
            else autoreset(self, holder, mailbox, plan))
        holder.info = info
    if self.output.spans is not None:
        (<Span>self.output.spans[env]).put_without_rewards(self.writer)
    opened = open_info(self, None)
    self.writer.put_entries(info, "info")
    return close_info(self, env, mailbox, opened, holder.observation)


cdef int prepare(WorkerLoop self, EnvHolder holder, Mailbox* mailbox, Phase phase, plan) except -1:
    """Does a spare's next autoreset now. An error is raised only when that autoreset is due."""
    try:
        holder.prepared = holder.copied(reset(self, holder, mailbox, phase, {}, plan))
    except Exception as error:
        if is_stale(self):
            raise
        holder.prepared = error, self.in_env
    return 0


cdef tuple autoreset(WorkerLoop self, EnvHolder holder, Mailbox* mailbox, plan):
    if holder.prepared is None:
        return reset(self, holder, mailbox, AUTORESETTING, {}, plan)
    result, holder.prepared = holder.prepared, None
    if isinstance(result[0], Exception):
        self.in_env = result[1]
        raise result[0]
    mailbox.ended = False
    return result


cdef inline tuple step(WorkerLoop self, EnvHolder holder, Mailbox* mailbox, action):
    enter_env(self, holder, STEPPING)
    env = holder.built() if holder.env is None else holder.env
    stopwatch_start(&holder.steps)
    result = env.step(action)
    leave_env(self, holder)
    mailbox.step_seconds = stopwatch_stop(&holder.steps)
    return checked(
        result, 5, "step() must return (observation, reward, terminated, truncated, info)")


cdef tuple reset(WorkerLoop self, EnvHolder holder, Mailbox* mailbox, Phase phase, dict keywords,
                 plan):
    if plan is not None and plan.seed is not None and keywords.get("seed") is None:
        keywords["seed"] = plan.seed
    holder.prepared = None
    enter_env(self, holder, phase)
    env = holder.built() if holder.env is None else holder.env
    stopwatch_start(&holder.resets)
    result = env.reset(**keywords)
    leave_env(self, holder)
    mailbox.reset_seconds = stopwatch_stop(&holder.resets)
    mailbox.ended = holder.is_new = False
    if self.output.spans is not None:
        (<Span>self.output.spans[self.current]).note_reset(keywords.get("mask"))
    return checked(result, 2, "reset() must return (observation, info)")


cdef int keep_ending(WorkerLoop self, Mailbox* mailbox, observation, rewards, info) except -1:
    """Starts the reply with the whole result of an episode's last step.

    The caller can read the result there even if this process dies in the reset that follows.
    """
    cdef MessageWriter writer = self.writer
    opened = writer.open(TUPLE_OF)
    writer.put(observation, "observation")
    writer.put(mailbox.reward if rewards is None else rewards, "reward")
    writer.put(mailbox.terminated != 0, "terminated")
    writer.put(mailbox.truncated != 0, "truncated")
    put_info(writer, info)
    writer.close(opened)
    if writer.overflowed:
        self.block.spill_message(mailbox, writer)
    mailbox.lead = ENDING
    return 0


cdef inline bint is_urgent(WorkerLoop self, const Mailbox* reply) noexcept:
    """Whether to hand a reply back at once, before the worker's other commands have run.

    With restarts, an episode's last step is urgent, because a crash of another env in this worker
    would lose it. A rollout can also ask for each reply at once.
    """
    return (reply.backup and (reply.ended or reply.endings)) or load_acquire(self.block.eager)


cdef call(WorkerLoop self, function, EnvHolder holder):
    enter_env(self, holder, CALLING)
    result = function(holder)
    leave_env(self, holder)
    return result


# The reply to a step or a reset has up to three cells, in this order: the reward if it is a vector
# (or a Span's cell), the info, and the observation's leaves that have no column, if there are any.

cdef inline Py_ssize_t open_info(WorkerLoop self, rewards) except -1:
    if self.output.reward is not None:
        put_rewards(self.writer, self.output.reward.nbytes, rewards)
    return self.writer.open(DICT_OF)


cdef inline int close_info(WorkerLoop self, Py_ssize_t env, Mailbox* mailbox, Py_ssize_t opened,
                           observation) except -1:
    """Ends the info that `open_info` began, and then writes the observation."""
    self.writer.close(opened)
    if mailbox.backup or mailbox.slot == IN_AREA or not self.output.is_plain:
        return write_in_full(self, env, mailbox, observation)
    return self.output.codec.write_row(
        self.output.ring.address(mailbox.slot), mailbox.row, observation, None)


cdef int write_in_full(WorkerLoop self, Py_ssize_t env, Mailbox* mailbox, observation) except -1:
    """Writes the observation into its row, and also its packed leaves and its backup, if any."""
    cdef Codec codec = self.output.codec
    cdef list packed = [] if codec.packed_paths else None
    write_row(self, mailbox, observation, packed)
    if packed is not None and self.output.spans is None:
        put_packed(self.writer, packed, codec.packed_paths)
    elif packed is not None:
        opened = self.writer.open(TUPLE_OF)
        for leaves in zip(*packed):
            put_packed(self.writer, leaves, codec.packed_paths)
        self.writer.close(opened)
    if mailbox.backup:  # a row's two envs share its backups
        row = env % codec.n if self.output.spans is None else (<Span>self.output.spans[env]).first
        write(self, codec, self.output.ring.address(mailbox.backup), row, observation, packed)
    return 0


cdef int put_packed(MessageWriter writer, leaves, tuple paths) except -1:
    opened = writer.open(TUPLE_OF)
    for leaf, path in zip(leaves, paths):
        writer.put(leaf, path)
    writer.close(opened)
    return 0


cdef int write_row(WorkerLoop self, const Mailbox* mailbox, observation, list packed) except -1:
    """Writes the observation into the row that the command names, in a slot or in the area."""
    cdef Output output = self.output
    if mailbox.slot != IN_AREA:
        return write(
            self, output.codec, output.ring.address(mailbox.slot), mailbox.row, observation, packed)
    if memcmp(&output.area, self.block.area, sizeof(AreaHeader)):
        open_area(output, self.block)
    return write(
        self, output.area_codec, output.area_memory.start, mailbox.row, observation, packed)


cdef inline int write(WorkerLoop self, Codec codec, char* batch, Py_ssize_t row, observation,
                      list packed) except -1:
    if self.output.spans is None:
        return codec.write_row(batch, row, observation, packed)
    cdef Span span = self.output.spans[self.current]
    return codec.write_span(batch, row, span.count, observation, packed)


cdef int open_area(Output output, ControlBlock block) except -1:
    """Points `output` at the present rollout's area, and maps that area if it is new.

    The latest mappings are kept: rollouts mostly take turns in two areas, and a mapping that has
    been used before causes no page faults.
    """
    cdef AreaHeader area = block.area[0]
    if (key := (area.offset, area.size, area.rows)) not in output.areas:
        if len(output.areas) == KEPT_AREAS:
            del output.areas[next(iter(output.areas))]
        codec = Codec(output.layout.resized(area.rows), output.codec.stream)
        output.areas[key] = block.areas.map(area.offset, area.size), codec
    output.area_memory, output.area_codec = output.areas[key]
    output.area = area
    return 0


cdef int put_rewards(MessageWriter writer, Py_ssize_t nbytes, rewards) except -1:
    """Adds a vector reward to the message as raw bytes. If `rewards` is None, adds zeros."""
    cdef char* target = writer.add(NONE, 0, 0, nbytes)
    if rewards is None:
        memset(target, 0, nbytes)
    else:
        copy_array(target, <cnp.ndarray?>rewards, False)
    return 0


cdef int put_info(MessageWriter writer, info) except -1:
    opened = writer.open(DICT_OF)
    writer.put_entries(info, "info")
    writer.close(opened)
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
    """Answers the env's command with `error`, and raises an alarm.

    In the caller's process this function runs no Python code, so a second Ctrl-C cannot interrupt
    it and make the command run twice.
    """
    cdef Mailbox* mailbox = self.block.mailbox(env)
    cdef bint in_env = self.in_env and not isinstance(error, ResultError)
    mailbox.kind = ERROR
    if self.report is None:
        # Wherever the caller's Ctrl-C has struck, the env's state is unknown.
        self.errors[env] = error, in_env or not isinstance(error, Exception), self.counters.phase
    else:
        follower = (<EnvHolder>self.holders[env - self.first_env]).follower
        refusal = follower and follower.end_call(True)
        if refusal and not isinstance(error, SnapshotError):
            cause, error = error, SnapshotError(refusal)
            error.__cause__ = cause
        if mailbox.lead == ENDING:
            self.writer.size = <char*>after(<Cell*>self.writer.start) - self.writer.start
        else:
            begin_message(self.block, mailbox, self.writer)
        self.writer.put((self.report(error), in_env, self.counters.phase), "the error")
        end_message(self.block, mailbox, self.writer)
    finish(self, position, True)
    self.block.processes.raise_alarm()
    return 0


cdef inline int enter_env(WorkerLoop self, EnvHolder holder, Phase phase) except -1:
    store_release(&self.counters.phase, phase)
    self.in_env = True
    if holder.follower is not None:
        holder.follower.begin_call(phase != CALLING)
    return 0


cdef inline int leave_env(WorkerLoop self, EnvHolder holder) except -1:
    if holder.follower is not None and not is_stale(self):
        if refusal := holder.follower.end_call(False):
            raise SnapshotError(refusal)
    self.in_env = False
    if is_stale(self):
        raise ClosedEnvironmentError("the envs were closed during a call, or are another process's")
    return 0


cdef inline bint is_stale(WorkerLoop self) noexcept:
    """Whether this is a child process that the env has made, or the envs have been closed."""
    return self.process[0] != self.home or self.closed


cdef int32_t lacking_commands(void* loop) noexcept nogil:
    cdef QueueCounters* counters = (<WorkerLoop>loop).counters
    return load_acquire(&counters.posted) == counters.finished and not is_leaving(<WorkerLoop>loop)


cdef inline bint is_leaving(WorkerLoop self) noexcept nogil:
    return load_acquire(self.stopping) or is_retiring(self.record)


cdef inline void prefetch_mailboxes(WorkerLoop self, uint32_t position, uint32_t posted) noexcept:
    cdef uint32_t ahead
    for ahead in range(min(posted - position, 3)):
        prefetch_mailbox(
            self.block.mailbox(self.block.queue_entry(self.worker, position + ahead)[0]))


cdef inline tuple checked(result, Py_ssize_t length, str rule):
    if not isinstance(result, (tuple, list)):
        raise ValueError(f"{rule}, not a {type(result).__name__}{OLD_STYLE}")
    if len(result) != length:
        raise ValueError(f"{rule}, not {len(result)} values{OLD_STYLE}")
    return tuple(result)


cpdef inline double as_reward(value) except? -1:
    """A scalar reward of any type or shape, as a float."""
    if PyFloat_Check(value):
        return PyFloat_AS_DOUBLE(value)
    try:
        return REWARD.as_number(value)
    except ValueError as error:
        if not hasattr(value, "__len__") or not (shape := np.shape(np.array(value, object))):
            raise
        raise ValueError(f"{error}; ShmVectorEnv and AsyncPool take vector rewards with "
                         f"reward_shape={shape}") from None
