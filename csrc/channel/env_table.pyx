"""The caller's table of envs, which sends them commands and is the one owner of their status.

env_table.pxd has a diagram of the states that an env passes through.

Ctrl-C takes effect wherever Python code runs. So each method first does everything that may run
Python code, and then changes the status in one compiled stretch. A signal handler may close the
table wherever Python code runs, too. So each method holds its own reference to what it is using.

The table decides nothing about failures. While it waits, it calls `recovery.check()`, and the
recovery calls `settle` with its verdicts. The table also asks `recovery.plan(env)` for what must go
with a restarted env's command.
"""
from collections import namedtuple

from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode

from shmvec.errors import blame

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t, uint32_t

from shmvec.native.actions cimport ActionSplitter
from shmvec.native.areas cimport AreaLease, AreaPool
from shmvec.native.codec cimport Codec
from shmvec.native.control_block cimport (CALL, ENDING, ERROR, FLAGGED, IN_AREA, NO_LEAD,
                                          NOT_CALLED, PLAN, REPEAT, RESET, STEP, AreaHeader,
                                          ControlBlock, Mailbox, Op, Phase, begin_message,
                                          end_message, open_message, open_reply, prefetch_mailbox)
from shmvec.native.message cimport Cell, MessageWriter, after, unpack
from shmvec.native.placement cimport note_cpu
from shmvec.native.queues cimport CommandQueues, Cursor, enqueue
from shmvec.native.replies cimport Outcome, ReplyReader, read_result
from shmvec.native.slots cimport FIRST_BACKUP, SlotRing
from shmvec.native.totals cimport Totals
from shmvec.native.wait cimport load_acquire, now_ns
from shmvec.native.worker_loop cimport WorkerLoop


cdef extern from "Python.h":
    Py_ssize_t PyDict_GET_SIZE(dict mapping)

cdef enum:
    CHECK_NS = 25_000_000  # how often a wait checks the timeouts, and whether the workers live

cdef object NEXT_STEP = AutoresetMode.NEXT_STEP
cdef int64_t FOREVER = 1_000_000_000_000_000_000  # nanoseconds, with room to add the time

cdef enum Condition:
    IS_PENDING, IS_STEP, IS_RESET, IS_CALL, IS_READY, IS_ERROR, IS_ENDED, IS_BROKEN,
    IS_RESTARTING, IS_STEPPABLE

cdef dict CONDITIONS = {
    "pending": IS_PENDING, "step": IS_STEP, "reset": IS_RESET, "call": IS_CALL, "ready": IS_READY,
    "error": IS_ERROR, "ended": IS_ENDED, "broken": IS_BROKEN, "restarting": IS_RESTARTING,
    "steppable": IS_STEPPABLE}

# What the recovery is told about an env. `op` is the Op of the env's command if that has no outcome
# yet, and otherwise None. `in_a_row` counts the env's failed resets in a row if that command is a
# reset, and otherwise its failed steps in a row. `new_seed` is 0 unless the next reset needs a new
# seed, and is then the count of new seeds so far.
EnvStatus = namedtuple(
    "EnvStatus", "op in_episode has_backup charges in_a_row restarting needs_recipe new_seed")
Activity = namedtuple("Activity", "replies env op phase")


@cython.final
cdef class EnvTable:
    """Sends commands to envs, waits for their replies, and hands out the outcomes.

    `shares` lists each worker's envs. `local` is the loop of the worker that runs in the caller's
    process, or None. `concurrency`, unless None, limits how many workers step or reset at once.
    """

    def __init__(self, ControlBlock block not None, shares, WorkerLoop local, concurrency, dumps,
                 dict seeds not None):
        self.envs = self.counts[<int>IDLE] = block.envs
        self.queues = CommandQueues(block, concurrency)
        self.local = local
        self.areas = AreaPool(block.areas)
        self.totals = Totals(self.envs)
        self.writer = MessageWriter(dumps)
        self.commands, self.held, self.reports, self.endings, self.sent_seeds = {}, {}, {}, {}, {}
        self.news, self.errors, self.causes, self.refusals, self.replays = {}, {}, {}, {}, {}
        self.seeds, self.unheard = seeds, {}
        self.records = <EnvRecord*>PyMem_Calloc(self.envs + 1, sizeof(EnvRecord))
        self.histories = <History*>PyMem_Calloc(self.envs, sizeof(History))
        if self.records == NULL or self.histories == NULL:
            raise MemoryError()
        self.records[self.envs].previous = self.records[self.envs].next = self.envs
        for worker, share in enumerate(shares):
            for env in share:
                self.records[<Py_ssize_t>env].worker = worker

    def __dealloc__(self):
        PyMem_Free(self.records)
        PyMem_Free(self.histories)

    def attach(self, ActionSplitter splitter, Codec codec, SlotRing ring, setup, reward_shape,
               bint keep_backups):
        """Readies the table for steps, once the spaces are known.

        With `setup.lockstep`, no env can be sent a command while any env is pending.
        """
        self.splitter = splitter
        self.reader = ReplyReader(
            open_queues(self).block, codec, ring, setup.merge_infos, reward_shape)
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

    @property
    def closed(self):
        return self.queues is None

    # The engine's verbs.
    #
    # `step` and `send` send to all the given envs, or to none if they raise. If one of those envs
    # is still running a cancelled command, they first wait for that command.
    #
    # An env's observation goes into its own row of the batch, unless `rows` names a row for each of
    # the envs. While a rollout is under way, `rows` are rows of the rollout's area.

    def step(self, actions, list envs=None, list rows=None, set skipped=None):
        """Sends each of `envs` its row of the batch `actions`. None stands for all envs.

        An env in `skipped` has a row in `actions`, but is sent nothing. Returns the leaves of
        `actions`, each as an array or a list.
        """
        cdef CommandQueues queues = open_queues(self)
        cdef Py_ssize_t place, env, count = self.envs if envs is None else len(envs)
        cdef bint skips = skipped is not None and len(skipped)
        cdef Mailbox* mailbox
        await_idle(self, queues.block, envs, rows)
        self.splitter.load(actions, count, envs)
        for place in range(count):
            env = place if envs is None else envs[place]
            if skips and env in skipped:
                continue
            if self.records[env].ended and self.autoreset is not NEXT_STEP and not self.steps_on:
                refuse_ended(self, env)
            mailbox = queues.block.mailbox(env)
            begin_command(self, env, mailbox, STEP)
            self.splitter.put_row(self.writer, place)
            end_message(queues.block, mailbox, self.writer)
        columns, self.splitter.columns = self.splitter.columns, None
        if skips:
            rows = rows and [rows[place] for place in range(count) if envs[place] not in skipped]
            envs = [envs[place] for place in range(count) if envs[place] not in skipped]
        post(self, queues, envs, rows)
        return columns

    def send(self, dict commands, list rows=None):
        """Sends each env its command. `commands` is {env: Command}."""
        cdef CommandQueues queues = open_queues(self)
        cdef list envs = list(commands)
        await_idle(self, queues.block, envs, rows)
        for env, command in commands.items():
            if command.op == STEP:
                self.splitter.check(command.argument, env)
            write_command(self, queues.block, env, command.op, command.argument, command.name)
        self.commands.update(commands)
        post(self, queues, envs, rows)

    def wait(self, which=None, timeout=None):
        """Waits until envs have outcomes. Returns False if `timeout` seconds pass first.

        `which` is a number k to wait for any k envs, a list to wait for those envs, or None to wait
        for all. With 0, this only collects the replies that have come. Envs that have no command
        are ignored. The wait ends early once an awaited env has failed for good.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}")
        cdef int64_t patience = FOREVER if timeout is None else in_ns(timeout)
        cdef Py_ssize_t count = outstanding(self)
        if type(which) is list:
            return wait_for(self, READY, 0, checked_envs(self, which), patience)
        return wait_for(self, READY, count if which is None else min(count, which), None, patience)

    def take(self, list envs=None):
        """Takes the results of steps or resets, as a batch: see ReplyReader.read_batch.

        `envs` is None for all envs. If the command of one of them has ended in an error, that error
        is taken and raised instead. In lockstep, the other envs' outcomes are then dropped.
        """
        cdef CommandQueues queues = open_queues(self)
        cdef ReplyReader reader = self.reader
        cdef Py_ssize_t place, count = self.envs if envs is None else len(envs)
        if PyDict_GET_SIZE(self.errors):
            for env in self.find("error", envs):
                outcome = self.errors[env]
                drop(self, None if self.lockstep else [env])
                raise outcome.value
        for place in range(count):
            record = self.records + (place if envs is None else <Py_ssize_t>envs[place])
            if record.state != READY or record.op == CALL:
                raise RuntimeError("there is no reply to take")
        try:
            batch = reader.read_batch(envs, self.slot, self.news)
        except Exception as error:
            drop(self, [error.env_id] if hasattr(error, "env_id") and not self.lockstep else envs)
            raise
        for place in range(count):
            mark_taken(self, queues.block, place if envs is None else envs[place])
        return batch

    def take_each(self, inbox, list envs=None):
        """Takes the Outcomes that `envs` have, and appends them to `inbox`. None is all envs.

        Ctrl-C could lose a return value, but cannot lose what is in `inbox`. Errors come first, and
        the other outcomes follow in order of arrival.
        """
        cdef CommandQueues queues = open_queues(self)
        cdef ReplyReader reader = self.reader
        cdef EnvRecord* record
        for env in self.find("ready", envs):
            record = self.records + <Py_ssize_t>env
            try:
                if record.state == GIVEN_UP:
                    outcome = self.errors[env]
                    outcome.ending = self.ending_of(env)
                elif record.op == CALL:
                    outcome = read_result(queues.block, env, self.commands[env].name)
                else:
                    outcome = reader.read_one(env, self.news.get(env))
            except Exception as error:
                outcome = Outcome(env, record.op, ERROR, blame(error, env))
                give_up(self, outcome)
            inbox.append(outcome)
            mark_taken(self, queues.block, env)

    def cancel(self, list envs=None):
        """Drops the outcomes of `envs`, now or when they come. None stands for all envs.

        A command that a worker has been sent still runs, but is not tried again if it fails. The
        error is then only logged. The envs' counts of failures in a row go back to 0.
        """
        cdef Py_ssize_t env
        if self.lockstep:
            self.refuse_in_rollout()
        for env in self.find("error", envs) if self.errors else ():
            note_unheard(self, env, self.errors[env].value)
        drop(self, checked_envs(self, envs))
        for env in range(self.envs) if envs is None else envs:
            self.histories[env].failed_steps = self.histories[env].failed_resets = 0
            self.histories[env].not_before = 0

    def find(self, str condition, which=None):
        """Returns the envs that meet `condition`.

        `which` is a number k for the first k such envs, a list to look only among those envs, or
        None for all. The conditions are:

        "pending": the env has a command whose outcome is still to be taken.
        "step", "reset", "call": the env is pending, with that kind of command.
        "ready": the env has an outcome. These envs come in the order of `take_each`.
        "error": the env has an outcome whose kind is ERROR or FLAGGED.
        "ended": the env's episode is over.
        "broken": a step or reset of the env has failed or was dropped, and no reset has followed.
        "restarting": the env has been restarted, and not been reset since.
        "steppable": the env is idle in the middle of an episode.
        """
        cdef Condition wanted = CONDITIONS[condition]
        cdef list found = [], among = checked_envs(self, which) if type(which) is list else None
        cdef Py_ssize_t env, most = self.envs if which is None or among is not None else which
        open_queues(self)
        if wanted != IS_READY and wanted != IS_ERROR:
            for env in range(self.envs) if among is None else among:
                if len(found) == most:
                    break
                if meets(self.records + env, wanted):
                    found.append(env)
            return found
        found.extend(self.errors)
        env = self.records[self.envs].next if wanted == IS_READY else self.envs
        while env != self.envs and len(found) < most:
            found.append(env)
            env = self.records[env].next
        if among is None:
            return found[:most]
        chosen = set(among)
        return [each for each in found if each in chosen]

    def await_cancelled(self, list envs):
        """Waits until `envs`, or with None all, have finished the commands that were dropped."""
        if self.counts[<int>CANCELLED] and lacking(self, CANCELLED, 0, checked_envs(self, envs)):
            wait_for(self, CANCELLED, 0, envs, FOREVER)

    # For a rollout.

    def refuse_in_rollout(self):
        if self.area_codec is not None:
            raise AlreadyPendingCallError(
                "a rollout is under way, and until it returns the envs take no other call",
                "rollout")

    cdef AreaLease begin_rollout(self, Codec codec):
        """Leases an area for a rollout's observations, and tells the workers where it lies.

        This first waits for cancelled commands, which may still write into an earlier area.
        """
        cdef ControlBlock block = open_queues(self).block
        self.refuse_in_rollout()
        await_idle(self, block, [], None)
        self.await_cancelled(None)
        cdef AreaLease lease = self.areas.lease(codec.nbytes)
        cdef ReplyReader reader = self.open_reader()
        block.area[0] = AreaHeader(lease.area.offset, lease.area.memory.size, codec.n)
        self.area_codec = reader.area_codec = codec
        reader.area = lease.area.memory.start
        return lease

    cdef ReplyReader open_reader(self):
        open_queues(self)
        return self.reader

    cdef int finish(self, Py_ssize_t env) except -1:
        """Marks a READY env's reply as taken, once the rollout has read it."""
        return mark_taken(self, open_queues(self).block, env)

    cdef int end_rollout(self) except -1:
        """Ends the rollout, and drops the outcomes that are still due for it."""
        cdef Py_ssize_t env
        self.area_codec = None
        if self.queues is None:
            return 0
        return drop(self, [env for env in range(self.envs) if self.records[env].in_area])

    # For the recovery.

    def failed_envs(self):
        """Collects the replies that have been handed back, and returns the envs that are FAILED."""
        cdef Py_ssize_t env
        collect_replies(self, open_queues(self))
        if not self.counts[<int>FAILED]:
            return []
        return [env for env in range(self.envs) if self.records[env].state == FAILED]

    def report_of(self, Py_ssize_t env):
        """Returns the Kind of a FAILED env's reply, and the reply's message.

        For FLAGGED, the message is the env's result. For ERROR, it is (the error, whether the env
        itself raised it, the worker's phase).
        """
        cdef ControlBlock block = open_queues(self).block
        cdef list keep = []
        if env not in self.reports:
            self.reports[env] = unpack(open_reply(block, block.mailbox(env), keep))
        return block.mailbox(env).kind, self.reports[env]

    def take_unheard(self):
        """Returns and forgets the errors of the commands that were dropped, by env.

        Each is an exception, or a message as in `report_of`.
        """
        unheard, self.unheard = self.unheard, {}
        return {env: unpack(<Cell*><char*>each) if type(each) is bytes else each
                for env, each in unheard.items()}

    def status(self, Py_ssize_t env):
        cdef EnvRecord* record = self.records + env
        cdef History* history = self.histories + env
        cdef bint due = record.state == BUSY or record.state == FAILED
        return EnvStatus(
            <Op>record.op if due else None, not (record.ended or record.broken), record.backup != 0,
            history.charges, failures_in_a_row(self, env)[0], record.restarting != 0,
            history.needs_recipe != 0, history.seeds if history.needs_seed else 0)

    def activity(self, Py_ssize_t worker):
        """Returns what the worker is doing, as an Activity, or None if its queue is empty."""
        cdef ControlBlock block = open_queues(self).block
        cdef uint32_t finished = load_acquire(&block.counters[worker].finished)
        if finished == block.counters[worker].posted:
            return None
        cdef Py_ssize_t env = block.queue_entry(worker, finished)[0]
        phase = <Phase>load_acquire(&block.counters[worker].phase)
        return Activity(finished, env, <Op>self.records[env].op, phase)

    def last_good(self, Py_ssize_t env):
        """Returns the env's observation that was taken last. The env must have a backup.

        The backup is intact: the user cannot edit a backup slot, and a command in flight writes to
        the other backup slot.
        """
        open_queues(self)
        return self.reader.read_backup(env, self.records[env].backup)

    def ending_of(self, Py_ssize_t env):
        """Returns the result of the env's pending step, if only the autoreset after it failed.

        Returns None in any other case.
        """
        cdef bytes packed = self.endings.get(env)
        return None if packed is None else unpack(<Cell*><char*>packed)

    def doom_worker(self, Py_ssize_t worker):
        """Ignores whatever the worker's present process answers from now on."""
        open_queues(self).cursors[worker].doomed = True

    def revive(self, Py_ssize_t worker, list envs):
        """Lets a dead worker's `envs` take commands again, as the worker gets a new process."""
        cdef Py_ssize_t env
        open_queues(self).cursors[worker].abandoned = False
        for env in envs:
            self.records[env].refused = False

    def has_abandoned(self, Py_ssize_t worker):
        """Whether the worker's death is settled, and it gets no new process."""
        return open_queues(self).cursors[worker].abandoned

    def settle(self, list verdicts, double delay, dead_worker, overdue):
        """Carries out a Verdict for each env that a failure has hit, all in one compiled step.

        A restarted env's next reset waits for `delay` seconds. If `dead_worker` is not None, the
        verdicts are for that worker's envs, and the worker gets a new process if they are
        restarted. `overdue` is None, or the env whose step took too long. That step gives no
        result, even if it has returned since.
        """
        cdef CommandQueues queues = open_queues(self)
        cdef Py_ssize_t env
        if dead_worker is not None:
            for verdict in verdicts:
                env = verdict.outcome.env
                if self.records[env].state == CANCELLED:
                    release(self, queues.block, env)
                elif self.records[env].state == BUSY and env != overdue and env not in self.held:
                    if save_ending(self, queues.block, env):
                        self.totals.add(env, queues.block.mailbox(env))
            queues.clear(dead_worker)
            if verdicts[0].cause is not None:
                queues.block.processes.request_restart(dead_worker)
            else:
                queues.cursors[<Py_ssize_t>dead_worker].abandoned = True
        for verdict in verdicts:
            carry_out(self, verdict, delay, dead_worker is not None)


cdef inline CommandQueues open_queues(EnvTable self):
    if self.queues is None:
        raise ClosedEnvironmentError(self.closed_because)
    return self.queues


cdef inline int64_t in_ns(double seconds) noexcept:
    return <int64_t>min(seconds * 1e9, <double>FOREVER)


cdef list checked_envs(EnvTable self, list envs):
    cdef int overflow
    for env in envs or ():
        # On overflow, the conversion gives -1, which is out of range too.
        if not 0 <= PyLong_AsLongLongAndOverflow(env, &overflow) < self.envs:
            raise ValueError(f"there is no env {env}: the ids are 0 to {self.envs - 1}")
    return envs


cdef inline Py_ssize_t outstanding(EnvTable self) noexcept:
    return self.envs - self.counts[<int>IDLE] - self.counts[<int>CANCELLED]


cdef inline bint is_pending(const EnvRecord* record) noexcept:
    return record.state != IDLE and record.state != CANCELLED


cdef inline bint meets(const EnvRecord* record, Condition condition) noexcept:
    if condition == IS_ENDED:
        return record.ended
    if condition == IS_BROKEN:
        return record.broken
    if condition == IS_RESTARTING:
        return record.restarting
    if condition == IS_STEPPABLE:
        return not (is_pending(record) or record.ended or record.broken)
    return is_pending(record) and (
        condition == IS_PENDING
        or condition == (IS_STEP if record.op == STEP else IS_CALL if record.op == CALL
                         else IS_RESET))


cdef inline void move(EnvTable self, Py_ssize_t env, State state) noexcept:
    """Changes an env's state, and updates the counts and the READY list. Nothing else does so."""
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


# Sending.

cdef int await_idle(EnvTable self, ControlBlock block, list envs, list rows) except -1:
    cdef Py_ssize_t env, count = self.envs if envs is None else len(envs)
    cdef bint free_running = self.area_codec is not None and rows is not None
    if self.lockstep and not free_running and (outstanding(self) or self.area_codec is not None):
        self.refuse_in_rollout()
        name = next(name for name in ("step", "reset", "call") if self.find(name, 1))
        raise AlreadyPendingCallError(
            f"a call to {name} is still pending. After Ctrl-C, reset() drops it. A signal "
            "handler runs in the middle of it, and should only set a flag", name)
    if not ascend(checked_envs(self, envs)) and len(set(envs)) != len(envs):
        raise ValueError(f"env {next(e for e in envs if envs.count(e) > 1)} is named twice")
    if rows is not None:
        check_rows(rows, count, self.area_codec.n if free_running else self.envs)
    if outstanding(self):
        for env in range(self.envs) if envs is None else envs:
            if is_pending(self.records + env):
                raise ValueError(f"env {env} is busy: its last result has not been received")
    cdef list awaited = None if self.lockstep else envs
    if self.counts[<int>CANCELLED] and lacking(self, CANCELLED, 0, awaited):
        wait_for(self, CANCELLED, 0, awaited, FOREVER)
        return await_idle(self, block, envs, rows)  # a signal's handler may have sent something
    if block.spill_header.wasted and self.counts[<int>IDLE] == self.envs:
        block.compact_spill()
    return 0


cdef int refuse_ended(EnvTable self, Py_ssize_t env) except -1:
    """Refuses a step of an env whose episode has ended, where there is no next-step autoreset.

    With same-step autoreset, an env stays ended only if that reset has failed. The step is then
    allowed if the env is being restarted.
    """
    if self.autoreset is AutoresetMode.DISABLED:
        raise AssertionError(f"env {env} has ended and autoreset is disabled: reset it")
    if not self.records[env].restarting:
        raise ResetNeeded(f"env {env} has ended, and its autoreset has failed: reset it")
    return 0


cdef bint ascend(list envs) except -1:
    """Whether `envs` strictly ascend, which shows without hashing that no env is named twice."""
    cdef Py_ssize_t env, last = -1
    for env in envs or ():
        if env <= last:
            return False
        last = env
    return True


cdef int check_rows(list rows, Py_ssize_t count, Py_ssize_t limit) except -1:
    cdef Py_ssize_t row
    if len(rows) != count:
        raise ValueError("there must be a row for each env")
    for row in rows:
        if not 0 <= row < limit:
            raise ValueError(f"there is no row {row}")
    return 0


cdef inline int begin_command(EnvTable self, Py_ssize_t env, Mailbox* mailbox, Op op) except -1:
    cdef bint planned = self.records[env].restarting or (op == RESET and env in self.seeds)
    mailbox.op = op
    mailbox.lead = PLAN if planned else NO_LEAD
    begin_message(mailbox, self.writer)
    if planned:
        open_queues(self)
        self.sent_seeds[env] = self.seeds.get(env)
        self.writer.put(self.recovery.plan(env), f"env {env}: the factory")
    return 0


cdef int write_command(EnvTable self, ControlBlock block, Py_ssize_t env, Op op, argument,
                       str name) except -1:
    begin_command(self, env, block.mailbox(env), op)
    self.writer.put(argument, f"env {env}: {name}")
    return end_message(block, block.mailbox(env), self.writer)


cdef int post(EnvTable self, CommandQueues queues, list envs, list rows) except -1:
    """Makes `envs` BUSY, and hands their filled mailboxes over to the workers."""
    cdef Py_ssize_t place, env, count = self.envs if envs is None else len(envs)
    cdef EnvRecord* record
    cdef bint in_area = rows is not None and self.area_codec is not None
    if self.reader is not None and self.counts[<int>IDLE] == self.envs:
        self.slot = self.reader.ring.choose()
    for place in range(count):
        env = place if envs is None else envs[place]
        record = self.records + env
        record.op = queues.block.mailbox(env).op
        record.row = env if rows is None else rows[place]
        record.in_area = in_area
        move(self, env, BUSY)
        if not ((record.refused or record.restarting) and is_kept_back(self, env)):
            hand_over(self, queues, env)
    # A caller that steps envs itself is as busy as a worker, so its CPU is not offered as a place
    # for workers to move to.
    if self.local is None:
        note_cpu(queues.block.processes.cpus)
    queues.wake_workers()
    return 0


cdef bint is_kept_back(EnvTable self, Py_ssize_t env) except -1:
    """Refuses or holds back the command of an env that has failed, if need be.

    Returns True if it did either, in which case the command must not be handed over now.
    """
    cdef EnvRecord* record = self.records + env
    if record.refused and (record.op == STEP or not record.restarting):
        refuse(self, env)
    elif record.op == RESET and self.histories[env].not_before > now_ns():
        self.held[env] = self.histories[env].not_before
    else:
        return False
    return True


cdef inline void hand_over(EnvTable self, CommandQueues queues, Py_ssize_t env) noexcept:
    cdef Mailbox* mailbox = queues.block.mailbox(env)
    cdef EnvRecord* record = self.records + env
    mailbox.row = record.row
    mailbox.slot = IN_AREA if record.in_area else self.slot
    mailbox.backup = FIRST_BACKUP + (record.backup == FIRST_BACKUP) if self.keep_backups else 0
    mailbox.ended = record.ended
    record.has_plan = mailbox.lead == PLAN
    enqueue(queues, record.worker, env, record.op == CALL)


cdef int64_t post_held(EnvTable self, CommandQueues queues, int64_t deadline) except -1:
    """Hands over the held commands that are due.

    Returns `deadline`, or the time at which the next held command is due if that is sooner.

    A held step is sent without its action. An env never takes a step twice, so the command's plan
    has the result to give instead.
    """
    cdef Py_ssize_t env
    cdef Op op
    for env, due in list(self.held.items()):
        if due > now_ns():
            deadline = min(deadline, <int64_t>due)
            continue
        op = <Op>self.records[env].op
        try:
            argument = None if op == STEP else self.commands[env].argument
            write_command(self, queues.block, env, op, argument, "the argument")
        except Exception as error:
            give_up(self, Outcome(env, op, ERROR, blame(error, env)))
        else:
            del self.held[env]
            hand_over(self, queues, env)
            queues.wake_workers()
    return deadline


# Waiting.

cdef bint wait_for(EnvTable self, State state, Py_ssize_t count, list envs,
                   int64_t patience) except -1:
    """Waits for replies. Returns False if `patience` nanoseconds pass first.

    If `state` is READY, the wait is for `envs` to be READY, or with None for any `count` envs. If
    `state` is CANCELLED, the wait is for `envs`, or with None all envs, to leave that state.
    """
    cdef CommandQueues queues = open_queues(self)
    cdef WorkerLoop local = self.local
    cdef int64_t until, now = now_ns(), deadline = now + patience
    while True:
        until = min(deadline, self.next_check)
        if PyDict_GET_SIZE(self.held):
            until = post_held(self, queues, until)
        if local is not None:
            local.drain()
        queues.await_replies(lacking(self, state, count, envs), until - now)
        open_queues(self)
        collect_replies(self, queues)
        now = now_ns()
        if (self.counts[<int>FAILED] or now >= self.next_check
                or load_acquire(queues.alarms) != queues.alarms_seen):
            check(self, queues)
        if lacking(self, state, count, envs) <= 0:
            return True
        PyErr_CheckSignals()
        if now >= deadline:
            return False


cdef inline Py_ssize_t lacking(EnvTable self, State state, Py_ssize_t count, list envs) except? -1:
    cdef Py_ssize_t env, missing = 0
    if envs is None and state == CANCELLED:
        return self.counts[<int>CANCELLED]
    if envs is None:
        return 0 if self.counts[<int>GIVEN_UP] else max(0, count - self.counts[<int>READY])
    for env in envs:
        if self.records[env].state == GIVEN_UP:
            return 0
        missing += (self.records[env].state == CANCELLED if state == CANCELLED
                    else self.records[env].state in (BUSY, FAILED))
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
            drop(self, None)
        raise
    post_held(self, open_queues(self), 0)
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
    cdef bint failed = mailbox.kind >= FLAGGED
    record.ended = mailbox.ended
    self.totals.add(env, mailbox)
    if mailbox.reset_seconds != NOT_CALLED:
        record.age = AT_START
    elif record.op == STEP and record.age == AT_START:
        record.age = UNDER_WAY
    if record.has_plan and mailbox.lead != PLAN:
        self.histories[env].needs_recipe = False
    if failed:
        if self.local is not None and env in self.local.errors:
            self.reports[env] = self.local.errors.pop(env)
    elif record.op == CALL:
        note_call(self, env)
    elif record.has_plan:
        note_restart(self, env, mailbox)
    elif self.keep_backups and record.op == STEP:
        self.histories[env].failed_steps = 0
    if record.state == CANCELLED:
        if mailbox.kind == ERROR:
            keep = []
            note_unheard(
                self, env, self.reports.get(env) or copy_of(open_reply(block, mailbox, keep)))
        return release(self, block, env)
    move(self, env, FAILED if failed else READY)
    return save_ending(self, block, env) if failed else 0


cdef int note_call(EnvTable self, Py_ssize_t env) except -1:
    if (command := self.commands[env]).replay_key is not None:
        replays = self.replays.setdefault(env, {})
        replays.pop(command.replay_key, None)
        replays[command.replay_key] = command.argument
    return 0


cdef int note_restart(EnvTable self, Py_ssize_t env, const Mailbox* mailbox) except -1:
    """Notes that a step or a reset which carried a plan has succeeded."""
    if mailbox.op != REPEAT and env in self.causes:
        self.news[env] = self.causes.pop(env)
    if mailbox.reset_seconds != NOT_CALLED:
        self.records[env].restarting = self.histories[env].needs_seed = False
        self.histories[env].failed_resets = 0
        self.records[env].refused = False
        # The seed has been used. A newer seed, given since the command was sent, must stay.
        if self.seeds.get(env) is self.sent_seeds[env]:
            self.seeds.pop(env, None)
    return 0


# Failures.

cdef bint save_ending(EnvTable self, ControlBlock block, Py_ssize_t env) except -1:
    """Saves the episode's last step, if the env's mailbox has one. Returns whether it has."""
    cdef list keep = []
    if block.mailbox(env).lead != ENDING:
        return False
    self.endings[env] = copy_of(open_message(block, block.mailbox(env), keep))
    return True


cdef inline bytes copy_of(const Cell* cell):
    return (<char*>cell)[:<char*>after(cell) - <char*>cell]


cdef inline int note_unheard(EnvTable self, Py_ssize_t env, error) except -1:
    self.unheard[env] = error
    self.next_check = 0
    return 0


cdef uint32_t* failures_in_a_row(EnvTable self, Py_ssize_t env) noexcept:
    cdef EnvRecord* record = self.records + env
    if record.op == RESET and record.state in (BUSY, FAILED):
        return &self.histories[env].failed_resets
    return &self.histories[env].failed_steps


cdef int carry_out(EnvTable self, verdict, double delay, bint died) except -1:
    cdef Outcome outcome = verdict.outcome
    cdef Py_ssize_t env = outcome.env
    cdef EnvRecord* record = self.records + env
    cdef History* history = self.histories + env
    cdef bint due = record.state == BUSY or record.state == FAILED
    if verdict.cause is not None:
        self.causes[env] = verdict.cause
        self.totals.envs[env].restarts += 1
        record.restarting = True
        history.not_before = now_ns() + in_ns(delay)
        history.charges += verdict.charged
        failures_in_a_row(self, env)[0] += verdict.charged
        if verdict.rebuilt:
            # A reset is tried again with the seed that it had. An autoreset gets another.
            history.seeds += not (due and record.op == RESET and history.needs_seed)
            history.needs_seed = history.needs_recipe = True
    if died and (verdict.cause is None or (verdict.stopped and not due)):
        self.refusals[env] = type(outcome.value), outcome.value.args
        record.refused, record.restarting = True, verdict.cause is not None
    if due and verdict.repeated:
        self.reports.pop(env, None)
        self.held[env] = history.not_before if record.op == RESET else 0
        move(self, env, BUSY)
    elif due:
        record.broken |= verdict.stopped
        give_up(self, outcome)
    return 0


cdef int refuse(EnvTable self, Py_ssize_t env) except -1:
    """Ends the env's command at once, with the error from the death of its worker."""
    kind, arguments = self.refusals[env]
    error = kind(*arguments)
    error.env_id = env
    return give_up(self, Outcome(env, self.records[env].op, ERROR, error))


cdef int give_up(EnvTable self, Outcome outcome) except -1:
    self.records[outcome.env].broken |= self.records[outcome.env].op != CALL
    self.held.pop(outcome.env, None)
    self.errors[outcome.env] = outcome
    move(self, outcome.env, GIVEN_UP)
    return 0


# Taking.

cdef inline int mark_taken(EnvTable self, ControlBlock block, Py_ssize_t env) except -1:
    cdef EnvRecord* record = self.records + env
    if record.state == READY and record.op != CALL:
        record.backup = block.mailbox(env).backup
        if record.op == RESET:
            record.broken = False
        elif not (record.has_plan or PyDict_GET_SIZE(self.commands)):  # the hot path
            move(self, env, IDLE)
            return 0
    return release(self, block, env)


cdef int drop(EnvTable self, list envs) except -1:
    cdef ControlBlock block = open_queues(self).block
    cdef Py_ssize_t env
    for env in range(self.envs) if envs is None else envs:
        if is_pending(self.records + env):
            self.records[env].broken |= self.records[env].op != CALL
            if self.records[env].state == BUSY and env not in self.held:
                move(self, env, CANCELLED)
            else:
                release(self, block, env)
    return 0


cdef int release(EnvTable self, ControlBlock block, Py_ssize_t env) except -1:
    cdef bint plain = self.records[env].state == READY and not self.records[env].has_plan
    move(self, env, IDLE)
    self.commands.pop(env, None)
    if not plain:
        for kept in (self.held, self.reports, self.endings, self.news, self.errors):
            (<dict>kept).pop(env, None)
    if self.records[env].op == CALL:
        block.free_stretch(block.mailbox(env))
    return 0
