"""The one owner of each env's status: see the diagram in env_table.pxd.

Ctrl-C takes effect wherever Python code runs. So each method first does all that may run some, and
then changes the status in one compiled stretch. A signal handler may close the table at the same
places, so each method holds its own reference to what it is using.
"""
from collections import namedtuple

from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t, uint32_t

from shmvec.native.actions cimport ActionSplitter
from shmvec.native.codec cimport Codec
from shmvec.native.control_block cimport (CALL, RESET, STEP, ControlBlock, Mailbox, Op, Phase,
                                          begin_message, end_message, open_message,
                                          prefetch_mailbox)
from shmvec.native.message cimport MessageWriter, unpack
from shmvec.native.placement cimport note_cpu
from shmvec.native.queues cimport CommandQueues, Cursor, enqueue
from shmvec.native.replies cimport ReplyReader, read_result
from shmvec.native.slots cimport FIRST_BACKUP, SlotRing
from shmvec.native.totals cimport Totals
from shmvec.native.wait cimport load_acquire, now_ns
from shmvec.native.worker_loop cimport DISABLED, Autoreset, WorkerLoop


cdef extern from "Python.h":
    Py_ssize_t PyDict_GET_SIZE(dict mapping)

cdef enum:
    CHECK_NS = 25_000_000  # how often a wait returns, so that timeouts and liveness are checked

# `op` is that of the command whose reply is still to be taken, or None.
EnvStatus = namedtuple("EnvStatus", ["op", "ended", "broken", "has_backup"])
Activity = namedtuple("Activity", ["replies", "env", "op", "phase"])


@cython.final
cdef class EnvTable:
    def __init__(self, ControlBlock block not None, shares, WorkerLoop local, concurrency, dumps):
        self.envs = self.counts[<int>IDLE] = block.envs
        self.queues = CommandQueues(block, concurrency)
        self.local = local
        self.totals = Totals(self.envs)
        self.writer = MessageWriter(dumps)
        self.commands, self.delayed, self.plans, self.reports, self.replays = {}, {}, {}, {}, {}
        self.records = <EnvRecord*>PyMem_Calloc(self.envs + 1, sizeof(EnvRecord))
        if self.records == NULL:
            raise MemoryError()
        self.records[self.envs].previous = self.records[self.envs].next = self.envs
        for worker, share in enumerate(shares):
            for env in share:
                self.records[<Py_ssize_t>env].worker = worker

    def __dealloc__(self):
        PyMem_Free(self.records)

    def attach(self, ActionSplitter splitter, Codec codec, SlotRing ring, Autoreset autoreset, *,
               bint lockstep, bint keep_backups, bint merge_infos, reward_shape):
        """Readies the table for steps. In `lockstep`, nothing is sent while a reply is due."""
        self.splitter = splitter
        self.reader = ReplyReader(open_queues(self).block, codec, ring, merge_infos, reward_shape)
        self.autoreset = autoreset
        self.lockstep = lockstep
        self.keep_backups = keep_backups

    def close(self, str reason):
        """Lets go of the shared memory. Sending and waiting raise from now on."""
        if self.queues is not None:
            if self.local is not None:
                self.local.closed = True
            self.closed_because = reason
            self.queues = self.reader = self.local = None

    # Sending. On an error nothing is sent. Nor is it if the result is False: then a cancelled
    # command is still running, and `wait_for_cancelled` comes first.

    def send_steps(self, actions, list envs):
        """Sends each of `envs`, or of all, its row of a batch."""
        cdef CommandQueues queues = open_queues(self)
        cdef Py_ssize_t row, env, count = self.envs if envs is None else len(envs)
        cdef Mailbox* mailbox
        if not are_idle(self, queues.block, envs):
            return False
        self.splitter.load(actions, count, envs)
        for row in range(count):
            env = row if envs is None else envs[row]
            if self.records[env].ended and self.autoreset == DISABLED:
                raise AssertionError(f"env {env} has ended and autoreset is disabled: reset it")
            mailbox = queues.block.mailbox(env)
            begin_command(self, env, mailbox, STEP, self.plans)
            self.splitter.put_row(self.writer, row)
            end_message(queues.block, mailbox, self.writer)
        self.splitter.columns = None
        choose_slot(self)
        post(self, queues, envs, 0)
        return True

    def send(self, dict commands, double delay):
        """Sends {env: Command}, to start in `delay` seconds."""
        cdef CommandQueues queues = open_queues(self)
        if not are_idle(self, queues.block, list(commands)):
            return False
        for env, command in commands.items():
            if command.op == STEP:
                self.splitter.check(command.argument, env)
        write_commands(self, queues.block, commands, self.plans)
        choose_slot(self)
        self.commands.update(commands)
        post(self, queues, list(commands), delay)
        return True

    # Waiting. True: it is over. False: the time is up. None: the workers need checking.

    def wait(self, Py_ssize_t count, double seconds):
        """Until `count` envs are ready, or all that have a command."""
        return wait_for(self, count, 0, seconds)

    def wait_for_cancelled(self, double seconds):
        return wait_for(self, 0, self.envs, seconds)

    # Taking replies.

    def take_batch(self, list envs):
        """The replies of `envs`, or of all, as a step's result."""
        cdef CommandQueues queues = open_queues(self)
        cdef ReplyReader reader = self.reader
        cdef Py_ssize_t row, count = self.envs if envs is None else len(envs)
        for row in range(count):
            record = self.records + (row if envs is None else <Py_ssize_t>envs[row])
            if record.state != READY or record.op == CALL:
                raise RuntimeError("there is no reply to take")
        try:
            batch = reader.read_batch(envs, self.slot)
        except Exception:
            self.cancel(envs)
            raise
        for row in range(count):
            mark_taken(self, queues.block, row if envs is None else envs[row])
        return batch

    def take_each(self, inbox):
        """Appends every Reply that is ready to `inbox`, where Ctrl-C cannot lose it."""
        cdef CommandQueues queues = open_queues(self)
        cdef ReplyReader reader = self.reader
        cdef Py_ssize_t env
        while (env := self.records[self.envs].next) != self.envs:
            try:
                inbox.append(read_result(queues.block, env, self.commands[env].name)
                             if self.records[env].op == CALL else reader.read_one(env))
            except Exception:
                self.cancel(None if self.lockstep else [env])
                raise
            mark_taken(self, queues.block, env)

    def take_result(self, Py_ssize_t env):
        """That of the env's call, which must be ready."""
        cdef CommandQueues queues = open_queues(self)
        if self.records[env].state != READY or self.records[env].op != CALL:
            raise RuntimeError("there is no result to take")
        reply = read_result(queues.block, env, self.commands[env].name)
        mark_taken(self, queues.block, env)
        return reply.value

    def cancel(self, list envs):
        """Drops the replies and errors of `envs`, or of all, now or when they come."""
        cdef Py_ssize_t env
        open_queues(self)
        for env in range(self.envs) if envs is None else envs:
            if self.records[env].state in (BUSY, READY, FAILED):
                self.records[env].broken |= self.records[env].op != CALL
                if self.records[env].state == BUSY and env not in self.delayed:
                    move(self, env, CANCELLED)
                else:
                    release(self, self.queues.block, env)

    # Recovery.

    def begin_check(self):
        """Starts a round of supervision. Returns the envs that have FAILED."""
        cdef CommandQueues queues = open_queues(self)
        cdef Py_ssize_t env
        queues.alarms_seen = load_acquire(queues.alarms)
        self.next_check = now_ns() + CHECK_NS
        collect_replies(self, queues)
        if not self.counts[<int>FAILED]:
            return []
        return [env for env in range(self.envs) if self.records[env].state == FAILED]

    def error_of(self, Py_ssize_t env):
        """The number of the env's failure, and what its worker has reported."""
        cdef ControlBlock block = open_queues(self).block
        cdef list keep = []
        if env not in self.reports:
            self.reports[env] = unpack(open_message(block, block.mailbox(env), keep))
        return self.records[env].failures, self.reports[env]

    def resets_of(self, Py_ssize_t env):
        return self.records[env].resets

    def command_of(self, Py_ssize_t env):
        """None for a row of `send_steps`."""
        return self.commands.get(env)

    def last_good(self, Py_ssize_t env):
        """[the observation that was taken last], or [] if there is none.

        It comes from a backup slot, which the user cannot edit and no command in flight writes to.
        """
        open_queues(self)
        cdef int backup = self.records[env].backup
        return [self.reader.read_backup(env, backup)] if backup else []

    def doom_worker(self, Py_ssize_t worker):
        """Ignores whatever the worker's present process answers from now on."""
        open_queues(self).cursors[worker].doomed = True

    def lose_worker(self, Py_ssize_t worker, share):
        """Fails every command of a worker that has ended, answered or not."""
        cdef CommandQueues queues = open_queues(self)
        cdef Py_ssize_t env
        for env in share:
            self.delayed.pop(env, None)
            if self.records[env].state == CANCELLED:
                release(self, queues.block, env)
            elif self.records[env].state != IDLE:
                move(self, env, FAILED)
        queues.clear(worker)

    def recover(self, dict plans, dict commands, double delay, list dropped, list broken):
        """Settles a failure in one step.

        Each of `plans` goes with its env's next command, `commands` are sent in place of those
        that failed, and the commands of the envs in `dropped` are forgotten.
        """
        cdef CommandQueues queues = open_queues(self)
        cdef Py_ssize_t env
        write_commands(self, queues.block, commands, self.plans | plans)
        self.plans.update(plans)
        for env in plans:
            self.totals.envs[env].restarts += 1
            if self.autoreset != DISABLED:  # its next step reports the lost episode
                self.records[env].ended = False
        for env in broken:
            self.records[env].broken = True
        for env in dropped:
            release(self, queues.block, env)
        for env in commands:
            self.reports.pop(env, None)
        self.commands.update(commands)
        post(self, queues, list(commands), delay)

    # Looking.

    @property
    def closed(self):
        return self.queues is None

    @property
    def outstanding(self):
        """How many envs have a command whose reply is still to be taken."""
        open_queues(self)
        return outstanding(self)

    @property
    def pending(self):
        """The first outstanding command as "step", "reset" or "call"; None if there is none."""
        cdef Py_ssize_t env
        open_queues(self)
        for env in range(self.envs if outstanding(self) else 0):
            if self.records[env].state in (BUSY, READY, FAILED):
                op = self.records[env].op
                return "step" if op == STEP else "call" if op == CALL else "reset"
        return None

    def status(self, Py_ssize_t env):
        cdef EnvRecord* record = self.records + env
        op = <Op>record.op if record.state in (BUSY, READY, FAILED) else None
        return EnvStatus(op, record.ended != 0, record.broken != 0, record.backup != 0)

    def activity(self, Py_ssize_t worker):
        """None if its queue is empty; else what it is doing."""
        cdef ControlBlock block = open_queues(self).block
        cdef uint32_t finished = load_acquire(&block.counters[worker].finished)
        if finished == block.counters[worker].posted:
            return None
        cdef Py_ssize_t env = block.queue_entry(worker, finished)[0]
        phase = <Phase>load_acquire(&block.counters[worker].phase)
        return Activity(finished, env, <Op>self.records[env].op, phase)

    def envs_with(self, Op op):
        """Those whose outstanding command is of this kind."""
        cdef Py_ssize_t env
        return [env for env in range(self.envs)
                if self.records[env].op == op and self.records[env].state in (BUSY, READY, FAILED)]

    def ready_envs(self, Py_ssize_t count):
        """The first `count` envs that are ready, in order of arrival."""
        cdef list envs = []
        cdef Py_ssize_t env = self.records[self.envs].next
        while env != self.envs and len(envs) < count:
            envs.append(env)
            env = self.records[env].next
        return envs

    def ended_envs(self):
        """Those whose episode is over."""
        cdef Py_ssize_t env
        return [env for env in range(self.envs) if self.records[env].ended]

    def steppable_envs(self):
        """Those that are idle in the middle of an episode."""
        cdef Py_ssize_t env
        return [env for env in range(self.envs) if self.records[env].state == IDLE
                and not self.records[env].ended and not self.records[env].broken]


cdef inline CommandQueues open_queues(EnvTable self):
    if self.queues is None:
        raise ClosedEnvironmentError(self.closed_because)
    return self.queues


cdef inline Py_ssize_t outstanding(EnvTable self) noexcept:
    return self.envs - self.counts[<int>IDLE] - self.counts[<int>CANCELLED]


cdef inline void move(EnvTable self, Py_ssize_t env, State state) noexcept:
    """Every change of state passes here."""
    cdef EnvRecord* record = self.records + env
    cdef EnvRecord* head = self.records + self.envs
    if record.state == READY:
        self.records[record.previous].next = record.next
        self.records[record.next].previous = record.previous
    if state == READY:
        record.previous, record.next = head.previous, self.envs
        self.records[head.previous].next = env
        head.previous = env
    self.counts[record.state] -= 1
    self.counts[<int>state] += 1
    record.state = state


cdef bint are_idle(EnvTable self, ControlBlock block, list envs) except -1:
    cdef bint idle = True
    if self.lockstep and outstanding(self):
        raise AlreadyPendingCallError(
            f"a call to {self.pending} is still pending. After Ctrl-C, reset() drops it. A signal "
            "handler runs in the middle of it, and should only set a flag", self.pending)
    if self.lockstep and self.counts[<int>CANCELLED]:
        return False
    if envs is not None:
        for env in envs:
            if not 0 <= env < self.envs:
                raise ValueError(f"there is no env {env}: the ids are 0 to {self.envs - 1}")
            if self.records[<Py_ssize_t>env].state == CANCELLED:
                idle = False
            elif self.records[<Py_ssize_t>env].state != IDLE:
                raise ValueError(f"env {env} is busy: its last result has not been received")
        if len(set(envs)) != len(envs):
            raise ValueError(f"env {next(e for e in envs if envs.count(e) > 1)} is named twice")
    if block.spill_header.wasted and self.counts[<int>IDLE] == self.envs:
        block.compact_spill()
    return idle


cdef inline int begin_command(EnvTable self, Py_ssize_t env, Mailbox* mailbox, Op op,
                              dict plans) except -1:
    mailbox.op = op
    mailbox.has_plan = PyDict_GET_SIZE(plans) != 0 and env in plans
    begin_message(mailbox, self.writer)
    if mailbox.has_plan:
        self.writer.put(plans[env], f"env {env}: the factory")
    return 0


cdef int write_commands(EnvTable self, ControlBlock block, dict commands, dict plans) except -1:
    for env, command in commands.items():
        begin_command(self, env, block.mailbox(env), command.op, plans)
        self.writer.put(command.argument, f"env {env}: {command.name}")
        end_message(block, block.mailbox(env), self.writer)
    return 0


cdef inline void choose_slot(EnvTable self) noexcept:
    if self.reader is not None and self.counts[<int>IDLE] == self.envs:
        self.slot = self.reader.ring.choose()


cdef int post(EnvTable self, CommandQueues queues, list envs, double delay) except -1:
    """Hands the filled mailboxes over."""
    cdef Py_ssize_t row, env, count = self.envs if envs is None else len(envs)
    cdef Mailbox* mailbox
    cdef EnvRecord* record
    for row in range(count):
        env = row if envs is None else envs[row]
        mailbox, record = queues.block.mailbox(env), self.records + env
        mailbox.slot = self.slot
        mailbox.backup = FIRST_BACKUP + (record.backup == FIRST_BACKUP) if self.keep_backups else 0
        mailbox.ended = record.ended
        record.op = mailbox.op
        record.has_plan = mailbox.has_plan
        move(self, env, BUSY)
        if delay and record.op == RESET:
            self.delayed[env] = now_ns() + <int64_t>min(delay * 1e9, 1e18)
        else:
            enqueue(queues, record.worker, env, record.op == CALL)
    if self.local is None:  # or the caller is a worker like the others
        note_cpu(queues.block.processes.cpus)
    queues.wake_workers()
    return 0


cdef int64_t post_delayed(EnvTable self, CommandQueues queues, int64_t deadline) except -1:
    """Queues the commands that are due. Returns `deadline`, or the time of the next if sooner."""
    for env, due in list(self.delayed.items()):
        if due <= now_ns():
            del self.delayed[env]
            enqueue(queues, self.records[<Py_ssize_t>env].worker, env, False)
        else:
            deadline = min(deadline, <int64_t>due)
    queues.wake_workers()
    return deadline


cdef wait_for(EnvTable self, Py_ssize_t replies, Py_ssize_t cancelled, double seconds):
    cdef CommandQueues queues = open_queues(self)
    cdef WorkerLoop local = self.local
    cdef int64_t until, now = now_ns(), deadline = self.next_check
    if seconds * 1e9 < deadline - now:
        deadline = now + <int64_t>(seconds * 1e9)
    replies = min(replies, outstanding(self))
    while True:
        until = post_delayed(self, queues, deadline) if self.delayed else deadline
        if local is not None:
            local.drain()
        queues.await_replies(lacking(self, replies, cancelled), until - now)
        open_queues(self)
        collect_replies(self, queues)
        now = now_ns()
        if (self.counts[<int>FAILED] or now >= self.next_check
                or load_acquire(queues.alarms) != queues.alarms_seen):
            return None
        if lacking(self, replies, cancelled) <= 0:
            return True
        PyErr_CheckSignals()
        if now >= deadline:
            return False


cdef inline Py_ssize_t lacking(EnvTable self, Py_ssize_t replies, Py_ssize_t cancelled) noexcept:
    if replies:
        return replies - self.counts[<int>READY]
    return min(cancelled, self.counts[<int>CANCELLED])


cdef int collect_replies(EnvTable self, CommandQueues queues) except -1:
    """Takes back the mailboxes that hold a reply."""
    cdef Py_ssize_t worker
    cdef uint32_t published, ahead
    cdef Cursor* cursor
    for worker in range(queues.workers):
        cursor = queues.cursors + worker
        if cursor.posted != cursor.collected and not cursor.doomed:
            published = load_acquire(&queues.counters[worker].published)
            for ahead in range(published - cursor.collected):
                prefetch_mailbox(queues.block.mailbox(
                    queues.block.queue_entry(worker, cursor.collected + ahead)[0]))
            while cursor.collected != published:
                cursor.collected += 1
                note_reply(self, queues.block,
                           queues.block.queue_entry(worker, cursor.collected - 1)[0])
    if queues.concurrency < queues.workers:
        queues.wake_workers()
    return 0


cdef inline int note_reply(EnvTable self, ControlBlock block, Py_ssize_t env) except -1:
    """What has happened to the env counts, whether or not anyone takes the reply."""
    cdef EnvRecord* record = self.records + env
    cdef Mailbox* mailbox = block.mailbox(env)
    record.ended = mailbox.ended
    self.totals.add(env, mailbox)
    if record.has_plan or mailbox.failed or record.op == CALL:
        note_side_effects(self, env, mailbox)
    if record.state == CANCELLED:
        return release(self, block, env)
    move(self, env, FAILED if mailbox.failed else READY)
    return 0


cdef int note_side_effects(EnvTable self, Py_ssize_t env, Mailbox* mailbox) except -1:
    cdef EnvRecord* record = self.records + env
    if record.has_plan and not mailbox.has_plan:
        del self.plans[env]
    if mailbox.failed:
        record.failures += 1
        if self.local is not None and env in self.local.errors:
            self.reports[env] = self.local.errors.pop(env)
    elif record.op == CALL and (command := self.commands[env]).replay_key is not None:
        replays = self.replays.setdefault(env, {})
        replays.pop(command.replay_key, None)
        replays[command.replay_key] = command.argument
    return 0


cdef inline int mark_taken(EnvTable self, ControlBlock block, Py_ssize_t env) except -1:
    cdef EnvRecord* record = self.records + env
    if record.op != CALL:
        record.backup = block.mailbox(env).backup
    if record.op == RESET:
        record.broken = False
        record.resets += 1
    if record.op == STEP and not PyDict_GET_SIZE(self.commands):  # the hot path
        move(self, env, IDLE)
        return 0
    return release(self, block, env)


cdef int release(EnvTable self, ControlBlock block, Py_ssize_t env) except -1:
    move(self, env, IDLE)
    self.commands.pop(env, None)
    self.reports.pop(env, None)
    self.delayed.pop(env, None)
    if self.records[env].op == CALL:
        block.free_stretch(block.mailbox(env))
    return 0
