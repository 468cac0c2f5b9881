"""Runs one rollout: gives ready envs to the policy, and has each step stored in its Columns.

Workers write a plain rollout's observations straight into its area. A rollout with a total ends
while steps are under way, and those must not write into what the user then holds. So its
observations come through a slot, and are copied.

Such steps are *carried*: they stay pending in the env table, and the table's `carry` is a Columns
of one step. That has each env's last observation, and what the policy gave for each carried step.

A batched env is one env to the schedule, and each of its steps counts as one entry. Only the
Columns and the policy see its rows.
"""
from functools import partial

import numpy as np
from gymnasium.error import ResetNeeded

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint32_t

from shmvec.native.areas cimport AreaLease
from shmvec.native.arrays cimport new_array
from shmvec.native.columns cimport Columns
from shmvec.native.env_table cimport EnvTable
from shmvec.native.pacer cimport Pacer
from shmvec.native.records cimport NEVER_RESET, size_of
from shmvec.native.rows cimport Rows
from shmvec.native.schedule cimport Schedule
from shmvec.native.wait cimport store_release

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64), BOOL = np.dtype(np.bool_)


@cython.final
cdef class RolloutRun(Schedule):
    """One rollout, which fills `columns` with `entries` entries.

    If `columns` has no memory, it gets an area. `new_carry()` makes a Columns of one step.
    `order` is the order in which the envs get their first turn.
    """
    cdef EnvTable table
    cdef readonly Columns columns
    cdef readonly cnp.ndarray carried  # by env: whether it starts with a carried step
    cdef Columns earlier  # the carry that this rollout continues from, or None
    cdef list arrived     # the envs whose carried step has its result in `earlier`, not yet here
    cdef AreaLease lease
    cdef object policy, to_arrays, new_carry, read_infos, store_extras
    cdef bint has_small_batches, has_asked

    def __init__(self, EnvTable table not None, Columns columns not None, entries, new_carry,
                 list order):
        Schedule.__init__(self, table, table.rows)
        self.table, self.columns, self.new_carry = table, columns, new_carry
        self.queue = order
        self.unfinished, self.carried, self.arrived = entries, np.zeros(columns.envs, bool), []

    def fill(self, repeat, policy, to_arrays, Pacer pacer, Py_ssize_t batch_size, listener):
        """Runs the rollout to its end.

        `repeat` is the command that has an env give its last observation again. With a `batch_size`
        of 0, `pacer` chooses the size of each batch. `listener` is None, or is called with this
        object at the start, every second, and at the end, even after an error.
        """
        cdef EnvTable table = self.table
        cdef Columns carry = None
        cdef Py_ssize_t row
        for row in range(self.envs):
            if table.records[table.env_at[row]].age == NEVER_RESET:
                raise ResetNeeded(f"env {row} has no episode: call reset() before rollout()")
        self.policy, self.to_arrays, self.read_infos = policy, to_arrays, self.columns.infos.merged
        self.store_extras = self.columns.store_extras
        self.has_small_batches = 0 < batch_size < self.envs
        self.lease = table.begin_rollout(None if self.columns.memory else self.columns.codec)
        try:
            if self.lease is not None:
                self.columns.memory = self.lease.area.memory
            if table.carry is None:
                targets = self.lease and [table.firsts[row] for row in range(self.envs)]
                table.send_commands(dict.fromkeys(range(self.envs), repeat), targets, None)
                table.wait()
                for row in table.find("ready"):
                    self.columns.take_reply(table, row)
            else:
                resume(self, table.carry)
            if listener is not None:
                listener(self)
            self.run(pacer, batch_size, False, listener)
            carry = carry_on(self)
        finally:
            table.end_rollout(carry)
            if listener is not None:
                listener(self)

    def hand_out(self):
        """Returns the base for the arrays that view the observations. Call it only once."""
        if self.lease is None:
            return self.columns.memory
        self.lease.hand_out()
        return self.lease

    cpdef int collect(self) except -1:
        cdef Py_ssize_t row
        while self.arrived and self.unfinished:
            copy_arrived(self, self.columns, row := self.arrived.pop())
            count_entry(self, row)
        for row in self.table.find("ready", self.unfinished):
            self.columns.take_reply(self.table, row)
            count_entry(self, row)
        return 0

    cpdef int act(self, list envs) except -1:
        # Handing back each reply at once costs the workers time. It pays only if the policy may be
        # called on part of a worker's envs.
        cdef uint32_t* eager = self.table.open_reader().block.eager
        if eager[0] != <uint32_t>(self.has_small_batches or self.pacer.overlaps):
            store_release(eager, not eager[0])
        if not self.has_asked:  # until now, the names in the carry have stood for the policy's
            self.columns.given, self.has_asked = {}, True
        return serve(self, envs)


cdef inline int count_entry(RolloutRun self, Py_ssize_t row) except -1:
    self.unfinished -= 1
    if (<int64_t*>cnp.PyArray_DATA(self.columns.done))[self.table.firsts[row]] < self.columns.steps:
        self.queue.append(row)
    return 0


cdef int serve(RolloutRun self, list envs) except -1:
    """Calls the policy on `envs`, and sends them its actions."""
    cdef Columns columns = self.columns
    cdef const int32_t* firsts = self.table.firsts
    cdef cnp.npy_intp env, row, step, start, place = 0, count = 0
    for env in envs:
        count += size_of(self.table, env)
    cdef cnp.ndarray cells = new_array(INT64, 1, &count), env_ids = new_array(INT64, 1, &count)
    cdef cnp.ndarray steps = new_array(INT64, 1, &count), starts = new_array(BOOL, 1, &count)
    cdef list targets = None if self.lease is None else []
    for env in envs:
        step = (<int64_t*>cnp.PyArray_DATA(columns.done))[firsts[env]]
        start = step * columns.envs
        for row in range(firsts[env], firsts[env + 1]):
            (<int64_t*>cnp.PyArray_DATA(cells))[place] = start + row
            (<int64_t*>cnp.PyArray_DATA(env_ids))[place] = row
            (<int64_t*>cnp.PyArray_DATA(steps))[place] = step
            cnp.PyArray_BYTES(starts)[place] = cnp.PyArray_BYTES(columns.starts)[start + row]
            place += 1
        if targets is not None:
            targets.append(start + columns.envs + firsts[env])
        self.active -= step + 1 == columns.steps
    cdef Rows rows = Rows.__new__(Rows)
    rows.env_ids, rows.steps, rows.starts = env_ids, steps, starts
    rows.source = partial(self.read_infos, cells)
    rows.keeper = partial(self.store_extras, self.to_arrays, cells)
    observations = columns.read_observations(<Py_ssize_t*>cnp.PyArray_DATA(cells), count)
    try:
        actions = self.ask(self.policy, observations, rows)
    finally:
        rows.keeper = False
    if not cnp.PyArray_CheckExact(actions):
        actions = self.to_arrays(actions)
    count_sent(self, envs, 1)
    try:
        leaves = self.table.step_in_rollout(actions, envs, targets)
    except ValueError as error:
        count_sent(self, envs, -1)
        error.args = (f"the policy got {count} rows, and must return their actions and nothing "
                      f"else. In the {type(actions).__name__} that it returned, {error}",)
        raise
    return columns.store_actions(cells, leaves)


cdef inline int count_sent(RolloutRun self, list envs, int change) except -1:
    cdef int64_t* sent = <int64_t*>cnp.PyArray_DATA(self.columns.sent)
    cdef Py_ssize_t env, row
    for env in envs:
        for row in range(self.table.firsts[env], self.table.firsts[env + 1]):
            sent[row] += change
    return 0


cdef int copy_arrived(RolloutRun self, Columns target, Py_ssize_t env) except -1:
    cdef const int32_t* firsts = self.table.firsts
    return target.copy_first_results(self.earlier, firsts[env], firsts[env + 1])


cdef int resume(RolloutRun self, Columns earlier) except -1:
    self.columns.continue_from(earlier, self.columns.done)
    self.earlier, self.carried = earlier, earlier.sent > 0
    cdef Py_ssize_t env
    self.arrived = [env for env in range(self.envs) if earlier.done[self.table.firsts[env]]]
    self.queue = [env for env in self.queue if not self.carried[self.table.firsts[env]]]
    if self.columns.steps == 1:
        self.active = len(self.queue)
    return 0


cdef Columns carry_on(RolloutRun self):
    """Moves the steps that have no entry yet into a new carry. Returns None if there are none."""
    cdef Columns carry, columns = self.columns
    if not len(rows := np.flatnonzero(columns.sent > columns.done)):
        return None
    carry = self.new_carry()
    carry.continue_from(columns, columns.done)
    for row in self.arrived:
        copy_arrived(self, carry, row)
    for column in (*columns.actions, *columns.extras.values()):
        column[columns.done[rows] * columns.envs + rows] = np.zeros((), column.dtype)
    return carry
