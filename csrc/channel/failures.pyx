"""What the env table remembers of failures, and how it carries out the recovery's verdicts.

Nothing is decided here: shmvec/engine/recovery.py does that. This code is compiled only so that
Ctrl-C cannot come between two of its changes.
"""
from collections import namedtuple

cimport cython
from libc.stdint cimport uint32_t

from shmvec.native.control_block cimport (CALL, ENDING, LOST, NOT_CALLED, PREPARE, REPEAT, RESET,
                                          STEP, ControlBlock, Mailbox, Op, Phase, open_message,
                                          open_reply)
from shmvec.native.message cimport Cell, copy_of, unpack
from shmvec.native.queues cimport CommandQueues
from shmvec.native.records cimport (AT_START, BUSY, CANCELLED, FAILED, GIVEN_UP, IDLE, PREPARING,
                                    READY, UNDER_WAY, EnvRecord, EnvRecords, env_in, is_pending,
                                    move, open_queues)
from shmvec.native.replies cimport Outcome
from shmvec.native.totals cimport Totals
from shmvec.native.wait cimport in_ns, load_acquire, now_ns

# `op` is the Op of the env's command if that has no outcome yet, and otherwise None.
EnvStatus = namedtuple("EnvStatus", "op in_episode has_backup restarting")
Activity = namedtuple("Activity", "replies env op phase")


@cython.final
cdef class History:
    """What is remembered of one env, beyond the record that every step touches."""

    def __cinit__(self):
        self.replays = {}

    def last_step(self):
        """Returns the result of the env's pending step, if only the reset after it is to come."""
        return None if self.ending is None else unpack(<Cell*><char*>self.ending)


cdef class EnvHistories(EnvRecords):
    """The part of the env table that the recovery uses. Its methods take envs, and not rows."""

    def __init__(self, shares, rows, dict seeds not None):
        EnvRecords.__init__(self, shares, rows)
        self.histories = [History() for _ in range(self.envs)]
        self.totals = Totals(self.envs, rows)
        self.seeds, self.held, self.news, self.unheard = seeds, {}, {}, {}

    def status(self, Py_ssize_t env):
        cdef EnvRecord* record = self.records + env
        return EnvStatus(<Op>record.op if is_due(record) else None,
                         not (record.ended or record.broken), record.backup != 0,
                         record.restarting != 0)

    def activity(self, Py_ssize_t worker):
        """Returns what the worker is doing, as an Activity, or None if its queue is empty."""
        cdef ControlBlock block = open_queues(self).block
        cdef uint32_t finished = load_acquire(&block.counters[worker].finished)
        if finished == block.counters[worker].posted:
            return None
        cdef Py_ssize_t env = block.queue_entry(worker, finished)[0]
        phase = <Phase>load_acquire(&block.counters[worker].phase)
        return Activity(finished, env, <Op>self.records[env].op, phase)

    def report_of(self, Py_ssize_t env):
        """Returns a FAILED env's error, whether the env raised it, and the worker's phase."""
        return unpacked_report(history_of(self, env).report)

    def take_unheard(self):
        """Returns and forgets the errors of dropped commands, by env.

        Each is an exception, or a report as from `report_of`.
        """
        unheard, self.unheard = self.unheard, {}
        return {env: unpacked_report(each) for env, each in unheard.items()}

    def doom_worker(self, Py_ssize_t worker):
        """Ignores whatever the worker's present process answers from now on."""
        open_queues(self).cursors[worker].doomed = True

    def has_abandoned(self, Py_ssize_t worker):
        """Whether the worker's death is settled, and it gets no new process."""
        return open_queues(self).cursors[worker].abandoned

    def revive(self, Py_ssize_t worker, list envs):
        """Lets a dead worker's `envs` take commands again, as the worker gets a new process."""
        cdef Py_ssize_t env
        open_queues(self).cursors[worker].abandoned = False
        for env in envs:
            self.records[env].refused = False

    cpdef int resume(self, Py_ssize_t env, bint ended, bint at_start) except -1:
        """Notes that the env has been put into another episode, which makes any failure good."""
        cdef EnvRecord* record = self.records + env
        cdef History history = history_of(self, env)
        record.ended, record.age = ended, AT_START if at_start else UNDER_WAY
        record.broken = record.restarting = record.refused = False
        history.needs_recipe = history.needs_new_seed = False
        history.cause = None
        return 0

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
                env = verdict.env
                if self.records[env].state in (CANCELLED, PREPARING):
                    self.release(queues.block, env)
                elif self.records[env].state == BUSY and env != overdue and env not in self.held:
                    if self.save_ending(queues.block, env):
                        self.totals.add(env, queues.block.mailbox(env))
            queues.clear(dead_worker)
            if verdicts[0].cause is not None:
                queues.block.processes.request_restart(dead_worker)
            else:
                queues.cursors[<Py_ssize_t>dead_worker].abandoned = True
        for verdict in verdicts:
            carry_out(self, verdict, delay, dead_worker is not None)

    # For the verbs.

    cdef int note_plan(self, Py_ssize_t env, const Mailbox* mailbox) except -1:
        """Notes that a command which carried a plan has succeeded."""
        cdef EnvRecord* record = self.records + env
        cdef History history = history_of(self, env)
        if history.cause is not None and record.op not in (CALL, REPEAT, PREPARE):
            self.news[record.row], history.cause = history.cause, None
        if mailbox.reset_seconds != NOT_CALLED:
            record.restarting = record.refused = history.needs_new_seed = False
            history.failed_resets = 0
            # The seed has been used. A newer seed, given since the command was sent, must stay.
            if self.seeds.get(env) is history.sent_seed:
                self.seeds.pop(env, None)
        return 0

    cdef int note_call(self, Py_ssize_t env) except -1:
        """Notes that a call has succeeded."""
        cdef History history = history_of(self, env)
        if (key := history.command.replay_key) is not None:
            history.replays.pop(key, None)
            history.replays[key] = history.command.argument
        return history.command.sets_state and self.resume(env, False, False)

    cdef int note_error(self, ControlBlock block, Py_ssize_t env, report) except -1:
        """Deals with a reply that is an error. `report` is None if it is in the mailbox."""
        cdef list keep = []
        report = report or copy_of(open_reply(block, block.mailbox(env), keep))
        if is_pending(self.records + env):
            history_of(self, env).report = report
            move(self, env, FAILED)
            return self.save_ending(block, env)
        if self.records[env].op != CALL:
            self.unheard[env], self.next_check = report, 0
        return self.release(block, env)

    cdef bint save_ending(self, ControlBlock block, Py_ssize_t env) except -1:
        """Saves the episode's last step, if the env's mailbox has one. Returns whether it has."""
        cdef Mailbox* mailbox = block.mailbox(env)
        cdef History history = history_of(self, env)
        cdef list keep = []
        if mailbox.lead == ENDING:
            history.ending = copy_of(open_message(block, mailbox, keep))
            history.is_ending_lost = mailbox.kind == LOST
        return mailbox.lead == ENDING

    cdef bint is_kept_back(self, Py_ssize_t env) except -1:
        """Refuses or holds back the command of an env that has failed, if need be.

        Returns True if it did either, in which case the command must not be handed over now.
        """
        cdef EnvRecord* record = self.records + env
        cdef History history = history_of(self, env)
        if record.refused and (record.op == STEP or not record.restarting):
            kind, arguments = history.refusal
            error = kind(*arguments)
            error.env_id = env % self.rows
            self.give_up(env, Outcome(record.row, record.op, error))
        elif record.op == RESET and history.not_before > now_ns():
            self.held[env] = history.not_before
        else:
            return False
        return True

    cdef int give_up(self, Py_ssize_t env, Outcome outcome) except -1:
        self.records[env].broken |= self.records[env].op != CALL
        self.held.pop(env, None)
        self.errors[env], outcome.row = outcome, self.records[env].row
        move(self, env, GIVEN_UP)
        return 0

    cdef int release(self, ControlBlock block, Py_ssize_t env) except -1:
        """Ends the env's command, and forgets all that belongs to it."""
        cdef EnvRecord* record = self.records + env
        cdef History history = history_of(self, env)
        if record.state != READY or record.has_plan:
            self.held.pop(env, None)
            self.errors.pop(env, None)
            self.news.pop(record.row, None)
        move(self, env, IDLE)
        history.command = history.report = history.ending = None
        if record.op == CALL:
            block.free_stretch(block.mailbox(env))
        return 0

    cdef int drop(self, list rows) except -1:
        """Drops the outcomes of `rows`, or with None of all envs, now or when they come."""
        cdef ControlBlock block = open_queues(self).block
        cdef Py_ssize_t place, env
        if rows is None:
            self.carry = None
        for place in range(self.envs if rows is None else len(self.checked(rows))):
            env = env_in(self, rows, place)
            if is_pending(self.records + env):
                self.records[env].broken |= self.records[env].op != CALL
                if self.records[env].state == BUSY and env not in self.held:
                    move(self, env, CANCELLED)
                else:
                    self.release(block, env)
        return 0


cdef inline bint is_due(const EnvRecord* record) noexcept:
    """Whether the env has a command that has no outcome yet."""
    return record.state == BUSY or record.state == FAILED


cdef unpacked_report(report):
    return unpack(<Cell*><char*>report) if type(report) is bytes else report


cdef int carry_out(EnvHistories self, verdict, double delay, bint died) except -1:
    cdef Py_ssize_t env = verdict.env
    cdef EnvRecord* record = self.records + env
    cdef History history = history_of(self, env)
    cdef bint due = is_due(record), in_reset = due and record.op == RESET
    if verdict.cause is not None:
        self.totals.envs[env].restarts += 1
        record.restarting, history.cause = True, verdict.cause
        history.not_before = now_ns() + in_ns(delay)
        history.charges += verdict.charged
        history.failed_resets += verdict.charged and in_reset
        history.failed_steps += verdict.charged and not in_reset
        if verdict.rebuilt:
            # A reset is tried again with the seed that it had. An autoreset gets another.
            history.seeds_used += not (in_reset and history.needs_new_seed)
            history.needs_new_seed = history.needs_recipe = True
    if died and (verdict.cause is None or (verdict.stopped and not due)):
        history.refusal = type(verdict.error), verdict.error.args
        record.refused, record.restarting = True, verdict.cause is not None
    if due and verdict.repeated:
        self.held[env], history.report = history.not_before if in_reset else 0, None
        move(self, env, BUSY)
    elif due:
        record.broken |= verdict.stopped
        self.give_up(env, Outcome(record.row, record.op, verdict.error))
    return 0
