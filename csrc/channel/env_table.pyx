"""The caller's table of envs. Its methods are the engine's verbs, and take rows.

records.pyx has the map from rows to envs, and failures.pyx what is remembered of failures. This
file follows a command's way: sending, waiting, and taking the outcome.

Ctrl-C takes effect wherever Python code runs. So each method first does everything that may run
Python code, and then changes the status in one compiled stretch. A signal handler may close the
table wherever Python code runs, too. So each method holds its own reference to what it is using.

The table decides nothing about failures. While it waits, it calls `recovery.check()`, and the
recovery calls `settle` with its verdicts. The table also asks `recovery.plan(env)` for what must go
with a restarted env's command.
"""
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from shmvec.errors import blame

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uint32_t

from shmvec.native.actions cimport ActionSplitter
from shmvec.native.areas cimport AreaLease, AreaPool
from shmvec.native.codec cimport Codec
from shmvec.native.control_block cimport (CALL, ENDING, ERROR, IN_AREA, NO_LEAD, NOT_CALLED, PLAN,
                                          PREPARE, RESET, STEP, AreaHeader, ControlBlock, Mailbox,
                                          Op, begin_message, end_message, is_transition,
                                          prefetch_mailbox)
from shmvec.native.failures cimport EnvHistories, History, history_of
from shmvec.native.message cimport MessageWriter
from shmvec.native.placement cimport note_cpu
from shmvec.native.queues cimport CommandQueues, Cursor, enqueue
from shmvec.native.records cimport (AT_START, BUSY, CANCELLED, FAILED, GIVEN_UP, IDLE, PREPARING,
                                    READY, UNDER_WAY, EnvRecord, State, count_of, env_in, exchange,
                                    is_pending, move, open_queues, outstanding, partner)
from shmvec.native.replies cimport Outcome, ReplyReader, read_result
from shmvec.native.slots cimport FIRST_BACKUP, SlotRing
from shmvec.native.wait cimport in_ns, load_acquire, now_ns
from shmvec.native.worker_loop cimport WorkerLoop


cdef extern from "Python.h":
    Py_ssize_t PyDict_GET_SIZE(dict mapping)

cdef enum:
    CHECK_NS = 25_000_000  # how often a wait checks the timeouts, and whether the workers live
    FOR_SPARE = -1         # in place of a time in `held`: the step waits for the row's spare

cdef object NEXT_STEP = AutoresetMode.NEXT_STEP
cdef int64_t FOREVER_NS = in_ns(float("inf"))


@cython.final
cdef class EnvTable(EnvHistories):
    """Sends commands to envs, waits for their replies, and hands out the outcomes.

    `shares` lists each worker's envs. `local` is the loop of the worker that runs in the caller's
    process, or None. `concurrency`, unless None, limits how many workers step or reset at once.
    """

    def __init__(self, ControlBlock block not None, shares, rows, WorkerLoop local, concurrency,
                 dumps, seeds):
        EnvHistories.__init__(self, shares, rows, seeds)
        self.queues = CommandQueues(block, concurrency)
        self.local = local
        self.areas = AreaPool(block.areas)
        self.writer = MessageWriter(dumps)

    def attach(self, ActionSplitter splitter, Codec codec, SlotRing ring, setup, reward_shape,
               bint keep_backups):
        """Readies the table for steps, once the spaces are known.

        With `setup.lockstep`, no row can be sent a command while any row is pending.
        """
        self.splitter = splitter
        self.set_sizes(setup.sizes)
        self.reader = ReplyReader(self, codec, ring, setup.merge_infos, reward_shape)
        self.autoreset = setup.autoreset
        self.lockstep, self.steps_on = setup.lockstep, setup.steps_on
        self.keep_backups = keep_backups

    def close(self, str reason):
        """Lets go of the shared memory. From now on, the verbs raise an error with `reason`."""
        if self.queues is not None:
            if self.local is not None:
                self.local.closed = True
            self.closed_because = reason
            self.areas.close()
            self.queues = self.reader = self.local = self.recovery = None
            self.salvage = self.carry = None

    # `step` and `send` send to all the given, distinct rows, or to none if they raise. If one of
    # their envs is still running a command whose outcome nobody takes, they first wait for that.

    def step(self, actions, list rows=None):
        """Sends each of `rows` its part of the batch `actions`."""
        await_idle(self, rows, STEP, self.lockstep)
        self.send_steps(actions, rows, None)

    cdef list send_steps(self, actions, list rows, list targets):
        cdef CommandQueues queues = open_queues(self)
        cdef Py_ssize_t place, env, count = count_of(self, rows)
        cdef Mailbox* mailbox
        self.splitter.load(actions, count, rows)
        for place in range(count):
            env = env_in(self, rows, place)
            if self.records[env].ended and self.autoreset is not NEXT_STEP:
                check_may_step_ended(self, env)
            mailbox = queues.block.mailbox(env)
            begin_command(self, env, mailbox, STEP)
            self.splitter.put_row(self.writer, place)
            end_message(queues.block, mailbox, self.writer)
        columns, self.splitter.columns = self.splitter.columns, None
        post(self, queues, rows, targets)
        return columns

    def send(self, dict commands, list switched=None):
        """Sends each row its command. `commands` is {row: Command}.

        The rows in `switched` first go over to their spares, and those get the commands.
        """
        reached = list(commands) + [row + self.rows for row in switched or ()]
        await_idle(self, reached, CALL, self.lockstep)
        self.send_commands(commands, None, switched)

    cdef int send_commands(self, dict commands, list targets, list switched) except -1:
        cdef CommandQueues queues = open_queues(self)
        cdef list rows = list(commands), envs = []
        for row, command in commands.items():
            env = self.env_at[<Py_ssize_t>row]
            envs.append(env := partner(self, env) if switched and row in switched else env)
            if command.op == STEP:
                self.splitter.check(command.argument, row)
            write_command(self, queues.block, env, command.op, command.argument, command.name)
        for env, (row, command) in zip(envs, commands.items()):
            history_of(self, env).command = command
            if self.env_at[<Py_ssize_t>row] != env:
                exchange(self, env)
        return post(self, queues, rows, targets)

    def prepare(self, list spare_rows):
        """Has these spares reset. Each keeps the result until its row comes to it."""
        cdef CommandQueues queues = open_queues(self)
        self.await_unheard(spare_rows)
        for row in spare_rows:
            prepare(self, queues, self.env_at[<Py_ssize_t>row], True)

    def wait(self, which=None, timeout=None):
        """Waits until rows have outcomes. Returns False if `timeout` seconds pass first.

        `which` is a number k to wait for any k rows, a list to wait for those rows, or None to wait
        for all. With 0, this only collects the replies that have come. Rows that have no command
        are ignored. The wait ends early once an awaited row has failed for good.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}")
        cdef int64_t patience = FOREVER_NS if timeout is None else in_ns(timeout)
        cdef Py_ssize_t count = outstanding(self)
        if type(which) is list:
            return wait_for(self, READY, 0, self.checked(which), patience)
        return wait_for(self, READY, count if which is None else min(count, which), None, patience)

    def await_idle(self):
        """Raises if the rows may not be sent a call now, and otherwise waits until all are idle."""
        await_idle(self, None, CALL, self.lockstep)

    def await_unheard(self, list rows):
        """Waits until the envs of `rows` have finished the commands whose outcomes nobody takes."""
        if lacking(self, IDLE, 0, self.checked(rows)):
            wait_for(self, IDLE, 0, rows, FOREVER_NS)

    def take(self, list rows=None):
        """Takes the results of steps or resets, as a batch: see ReplyReader.read_batch.

        If the command of one of `rows` has ended in an error, that error is taken and raised
        instead. In lockstep, the other rows' outcomes are then dropped.
        """
        cdef CommandQueues queues = open_queues(self)
        cdef ReplyReader reader = self.reader
        cdef Py_ssize_t place, count = self.rows if rows is None else len(self.checked(rows))
        for row in self.find("error", rows) if PyDict_GET_SIZE(self.errors) else ():
            try:
                if self.salvage is not None:
                    self.salvage()
                raise self.errors[self.env_at[<Py_ssize_t>row]].value
            finally:
                if not self.closed:
                    self.drop(None if self.lockstep else [row])
        for place in range(count):
            record = self.records + env_in(self, rows, place)
            if record.state != READY or record.op == CALL:
                raise RuntimeError("there is no reply to take")
        try:
            batch = reader.read_batch(rows, self.slot, self.news)
        except Exception as error:
            self.drop([error.env_id] if hasattr(error, "env_id") and not self.lockstep else rows)
            raise
        for place in range(count):
            mark_taken(self, queues.block, env_in(self, rows, place))
        return batch

    def take_each(self, inbox, list rows=None):
        """Takes the Outcomes that `rows` have, and appends them to `inbox`.

        Ctrl-C could lose a return value, but cannot lose what is in `inbox`. Errors come first, and
        the other outcomes follow in order of arrival.
        """
        cdef CommandQueues queues = open_queues(self)
        cdef ReplyReader reader = self.reader
        cdef Py_ssize_t row, env
        for row in self.find("ready", rows):
            env = self.env_at[row]
            try:
                if self.records[env].state == GIVEN_UP:
                    outcome = self.errors[env]
                    outcome.ending = history_of(self, env).last_step()
                elif self.records[env].op == CALL:
                    outcome = read_result(self, row, history_of(self, env).command.name)
                else:
                    outcome = reader.read_one(row, self.news.get(row))
            except Exception as error:
                outcome = Outcome(row, self.records[env].op, blame(error, row % self.rows))
                self.give_up(env, outcome)
            inbox.append(outcome)
            mark_taken(self, queues.block, env)

    def cancel(self, list rows=None):
        """Drops the outcomes of `rows`, now or when they come.

        A command that a worker has been sent still runs, but is not tried again if it fails. The
        error of a step or reset is then only logged. The counts of failures in a row go back to 0.
        """
        cdef Py_ssize_t place, env
        cdef History history
        if self.is_rolling:
            self.refuse_out_of_turn(False)
        for place in range(count_of(self, self.checked(rows))):
            history = history_of(self, env := env_in(self, rows, place))
            history.failed_steps = history.failed_resets = history.not_before = 0
            if env in self.errors and self.records[env].op != CALL:
                self.unheard[env], self.next_check = self.errors[env].value, 0
        self.drop(rows)

    def valid(self):
        return self.open_reader().valid()

    # For the recovery.

    def failed_envs(self):
        """Collects the replies that have been handed back, and returns the envs that are FAILED."""
        cdef Py_ssize_t env
        collect_replies(self, open_queues(self))
        if not self.counts[<int>FAILED]:
            return []
        return [env for env in range(self.envs) if self.records[env].state == FAILED]

    def last_good(self, Py_ssize_t env):
        """Returns the observation of the env's row that was taken last. It must have a backup.

        The backup is intact: the user cannot edit a backup slot, and a command in flight writes to
        the other backup slot.
        """
        return self.open_reader().read_backup(env % self.rows, self.records[env].backup)

    # For a rollout. `targets` is None, or has the row of its area for each observation.

    cdef AreaLease begin_rollout(self, Codec codec):
        """With a `codec`, leases an area for the observations, and tells the workers where it lies.

        This first waits for cancelled commands, which may still write into an earlier area.
        """
        cdef AreaLease lease = None
        if self.carry is None or self.is_rolling or self.find("call", 1):
            await_idle(self, None, CALL, True)
        if codec is not None:
            lease = self.areas.lease(codec.nbytes)
            reader = self.open_reader()
            reader.area, reader.area_codec = lease.area.memory.start, codec
            reader.block.area[0] = AreaHeader(lease.area.offset, lease.area.memory.size, codec.n)
        self.is_rolling = True
        return lease

    cdef list step_in_rollout(self, actions, list rows, list targets):
        """As `step`. Returns the leaves of `actions`."""
        await_idle(self, rows, STEP, False)
        return self.send_steps(actions, rows, targets)

    cdef ReplyReader open_reader(self):
        open_queues(self)
        return self.reader

    cdef int finish(self, Py_ssize_t env) except -1:
        """Marks a READY env's reply as taken, once the rollout has read it."""
        return mark_taken(self, open_queues(self).block, env)

    cdef int end_rollout(self, carry) except -1:
        """Without a `carry`, drops the outcomes that are still due for the rollout."""
        self.is_rolling = False
        if self.queues is not None:
            self.carry, self.queues.block.eager[0] = carry, False
        return self.queues is not None and carry is None and self.drop(None)


# Sending.

cdef int await_idle(EnvTable self, list rows, Op op, bint in_lockstep) except -1:
    """Raises unless `rows` may be sent commands, and waits until their mailboxes are free."""
    cdef ControlBlock block = open_queues(self).block
    cdef Py_ssize_t place, env
    if in_lockstep and (outstanding(self) or self.is_rolling or self.carry is not None):
        self.refuse_out_of_turn(op == STEP)
    if rows is not None:
        self.checked(rows)
    for place in range(count_of(self, rows) if outstanding(self) else 0):
        if is_pending(self.records + (env := env_in(self, rows, place))):
            row = self.records[env].row
            raise ValueError(f"env {row} is busy: its last result has not been received")
    if self.counts[<int>CANCELLED] + self.counts[<int>PREPARING] and lacking(self, IDLE, 0, rows):
        wait_for(self, IDLE, 0, rows, FOREVER_NS)
        return await_idle(self, rows, op, in_lockstep)  # a signal's handler may have sent something
    if block.spill_header.wasted and self.counts[<int>IDLE] == self.envs:
        block.compact_spill()
    return 0


cdef int check_may_step_ended(EnvTable self, Py_ssize_t env) except -1:
    """Refuses a step of an env whose episode has ended, where there is no next-step autoreset.

    With same-step autoreset, an env stays ended only if that reset has failed or was dropped. The
    step is then allowed if the env is being restarted, or if a spare can take over.
    """
    if self.autoreset is AutoresetMode.DISABLED and not self.steps_on:
        raise AssertionError(f"env {env} has ended and autoreset is disabled: reset it")
    if not (self.steps_on or self.records[env].restarting or self.rows < self.envs):
        raise ResetNeeded(f"env {env} has ended, and its autoreset has failed: reset it")
    return 0


cdef inline int begin_command(EnvTable self, Py_ssize_t env, Mailbox* mailbox, Op op,
                              bint planned=False) except -1:
    if self.records[env].restarting or (op in (RESET, PREPARE) and env in self.seeds):
        planned = True
    mailbox.op = op
    mailbox.lead = PLAN if planned else NO_LEAD
    begin_message(open_queues(self).block, mailbox, self.writer)
    if planned:
        history_of(self, env).sent_seed = self.seeds.get(env)
        self.writer.put(self.recovery.plan(env), f"env {env}: the factory")
    return 0


cdef int write_command(EnvTable self, ControlBlock block, Py_ssize_t env, Op op, argument,
                       str name, bint planned=False) except -1:
    begin_command(self, env, block.mailbox(env), op, planned)
    self.writer.put(argument, f"env {env}: {name}")
    return end_message(block, block.mailbox(env), self.writer)


cdef int post(EnvTable self, CommandQueues queues, list rows, list targets) except -1:
    """Makes the envs of `rows` BUSY, and hands their filled mailboxes over to the workers."""
    cdef Py_ssize_t place, env
    cdef EnvRecord* record
    cdef bint has_spares = self.rows < self.envs
    if self.reader is not None and not outstanding(self):
        self.slot = self.reader.ring.choose()
    for place in range(count_of(self, rows)):
        record = self.records + (env := env_in(self, rows, place))
        record.op = queues.block.mailbox(env).op
        record.in_area = targets is not None
        record.target = self.firsts[record.row] if targets is None else targets[place]
        move(self, env, BUSY)
        if has_spares and record.ended and record.op == STEP:
            self.held[env] = FOR_SPARE
        elif not ((record.refused or record.restarting) and self.is_kept_back(env)):
            hand_over(self, queues, env)
    # A caller that steps envs itself is as busy as a worker, so its CPU is not offered as a place
    # for workers to move to.
    if self.local is None:
        note_cpu(queues.block.processes.cpus)
    queues.wake_workers()
    return has_spares and post_held(self, queues, 0)


cdef inline void hand_over(EnvTable self, CommandQueues queues, Py_ssize_t env) noexcept:
    cdef Mailbox* mailbox = queues.block.mailbox(env)
    cdef EnvRecord* record = self.records + env
    mailbox.row = record.target
    mailbox.slot = IN_AREA if record.in_area else self.slot
    mailbox.backup = FIRST_BACKUP + (record.backup == FIRST_BACKUP) if self.keep_backups else 0
    mailbox.ended = record.ended
    record.has_plan = mailbox.lead == PLAN
    enqueue(queues, record.worker, env, record.op == CALL)


cdef int64_t post_held(EnvTable self, CommandQueues queues, int64_t deadline) except -1:
    """Hands over the held commands that are due.

    Returns `deadline`, or the time at which the next held command is due if that is sooner.
    """
    cdef Py_ssize_t env
    cdef int64_t due
    for env, due in list(self.held.items()) if PyDict_GET_SIZE(self.held) else ():
        if due > now_ns():
            deadline = min(deadline, due)
        elif due != FOR_SPARE:
            send_held(self, queues, env)
        elif self.records[partner(self, env)].state == IDLE:
            swap(self, queues, env)
    return deadline


cdef int send_held(EnvTable self, CommandQueues queues, Py_ssize_t env) except -1:
    """Writes a held command anew, and hands it over.

    A step is sent without its action. An env never takes a step twice, so the command's plan has
    the result to give instead, unless the step is only a reset.
    """
    cdef Op op = <Op>self.records[env].op
    cdef History history = history_of(self, env)
    cdef bint planned = history.ending is not None or history.cause is not None or env in self.seeds
    try:
        argument = None if op == STEP else history.command.argument
        write_command(self, queues.block, env, op, argument, "the argument", planned)
    except Exception as error:
        return self.give_up(env, Outcome(0, op, blame(error, env % self.rows)))
    del self.held[env]
    hand_over(self, queues, env)
    queues.wake_workers()
    return 0


cdef int swap(EnvTable self, CommandQueues queues, Py_ssize_t env) except -1:
    """Passes the step of an env whose episode has ended on to its spare, which takes over the row.

    To the spare, that step is an autoreset like any other. It only happens to be done already.
    """
    cdef Py_ssize_t spare = partner(self, env)
    cdef EnvRecord* old = self.records + env
    cdef EnvRecord* new = self.records + spare
    cdef History ended = history_of(self, env), following = history_of(self, spare)
    following.ending, following.is_ending_lost = ended.ending, ended.is_ending_lost
    new.op, new.target, new.in_area, new.ended = STEP, old.target, old.in_area, True
    exchange(self, env)
    self.release(queues.block, env)
    move(self, spare, BUSY)
    self.held[spare] = 0
    if not (new.refused and self.is_kept_back(spare)):
        send_held(self, queues, spare)
    return prepare(self, queues, env, False)


cdef int prepare(EnvTable self, CommandQueues queues, Py_ssize_t env, bint by_user) except -1:
    if not self.records[env].refused:
        write_command(self, queues.block, env, PREPARE, by_user, "a flag")
        self.records[env].op = PREPARE
        move(self, env, PREPARING)
        hand_over(self, queues, env)
        queues.wake_workers()
    return 0


# Waiting.

cdef bint wait_for(EnvTable self, State state, Py_ssize_t count, list rows,
                   int64_t patience) except -1:
    """Waits until `lacking` is 0. Returns False if `patience` nanoseconds pass first."""
    cdef CommandQueues queues = open_queues(self)
    cdef WorkerLoop local = self.local
    cdef int64_t until, now = now_ns(), deadline = now + patience
    while True:
        until = min(deadline, self.next_check)
        if PyDict_GET_SIZE(self.held):
            until = post_held(self, queues, until)
        if local is not None:
            local.drain()
        queues.await_replies(lacking(self, state, count, rows), until - now)
        open_queues(self)
        collect_replies(self, queues)
        now = now_ns()
        if (self.counts[<int>FAILED] or now >= self.next_check
                or load_acquire(queues.alarms) != queues.alarms_seen):
            check(self, queues)
        if PyDict_GET_SIZE(self.held):
            post_held(self, open_queues(self), 0)
        if lacking(self, state, count, rows) <= 0:
            return True
        PyErr_CheckSignals()
        if now >= deadline:
            return False


cdef inline Py_ssize_t lacking(EnvTable self, State state, Py_ssize_t count, list rows) except? -1:
    """How many replies a wait still needs.

    If `state` is READY, the wait is for `rows` to be READY, or with None for any `count` rows. If
    `state` is IDLE, the wait is for `rows` to be neither CANCELLED nor PREPARING.
    """
    cdef Py_ssize_t place, missing = 0
    cdef int present
    if rows is None and state == READY:
        return 0 if self.counts[<int>GIVEN_UP] else max(0, count - self.counts[<int>READY])
    for place in range(count_of(self, rows)):
        present = self.records[env_in(self, rows, place)].state
        if present == GIVEN_UP and state == READY:
            return 0
        missing += present in (BUSY, FAILED) if state == READY else IDLE < present < BUSY
    return missing


cdef int check(EnvTable self, CommandQueues queues) except -1:
    """Has the recovery look for failures and timeouts, and settle them.

    This raises only if no env can go on, as when the keeper is gone.
    """
    queues.alarms_seen = load_acquire(queues.alarms)
    self.next_check = now_ns() + CHECK_NS
    try:
        self.recovery.check()
    except Exception:
        open_queues(self)  # a signal's handler may have closed the envs during the check
        if self.lockstep:
            self.drop(None)
        raise
    open_queues(self)
    return 0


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
    """Updates an env's status and totals from its reply, even if nobody will take the reply."""
    cdef EnvRecord* record = self.records + env
    cdef Mailbox* mailbox = block.mailbox(env)
    record.ended = mailbox.ended
    self.totals.add(env, mailbox)
    if mailbox.reset_seconds != NOT_CALLED:
        record.age = AT_START
    elif record.age == AT_START and (mailbox.ended or mailbox.step_seconds != NOT_CALLED):
        record.age = UNDER_WAY
    if record.has_plan and mailbox.lead != PLAN:
        history_of(self, env).needs_recipe = False
    if mailbox.kind == ERROR:
        return self.note_error(block, env, self.local and self.local.errors.pop(env, None))
    if record.op == CALL:
        self.note_call(env)
    elif record.has_plan:
        self.note_plan(env, mailbox)
    elif self.keep_backups and record.op == STEP:
        history_of(self, env).failed_steps = 0
    if record.state != BUSY:
        return self.release(block, env)
    if mailbox.ended and mailbox.lead == ENDING:  # the worker has left the reset to the spare
        self.held[env] = FOR_SPARE
        return self.save_ending(block, env)
    move(self, env, READY)
    return 0


# Taking.

cdef inline int mark_taken(EnvTable self, ControlBlock block, Py_ssize_t env) except -1:
    cdef EnvRecord* record = self.records + env
    if record.state == READY and record.op != CALL:
        record.backup, record.valid = block.mailbox(env).backup, is_transition(block.mailbox(env))
        if record.op == RESET:
            record.broken = False
        elif record.op == STEP and not record.has_plan:  # the hot path
            move(self, env, IDLE)
            return 0
    return self.release(block, env)
