"""Which env each row points at, and what state each env is in. records.pxd has the states.

The fronts know only *rows*: the rows of a batch. Workers, failures and timeouts know only *envs*.
Usually row i points at env i. With `reset_ahead`, n rows have 2n envs: row i points at env i or at
env n + i, whichever is playing, and the *spare row* n + i points at the other.

A batched env has a *span* of rows in the user's batch. They are always sent, waited for and failed
together. So the table keeps one row for the whole span, and `firsts` tells where that span lies.
"""
import operator
from collections import Counter

from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int32_t

from shmvec.native.control_block cimport CALL, STEP


cdef enum Condition:
    IS_PENDING, IS_STEP, IS_RESET, IS_CALL, IS_READY, IS_ERROR, IS_ENDED, IS_BROKEN, IS_STEPPABLE
    IS_VALID, IS_RESTARTING

cdef dict CONDITIONS = {
    "pending": IS_PENDING, "step": IS_STEP, "reset": IS_RESET, "call": IS_CALL, "ready": IS_READY,
    "error": IS_ERROR, "ended": IS_ENDED, "broken": IS_BROKEN, "steppable": IS_STEPPABLE,
    "valid": IS_VALID, "restarting": IS_RESTARTING}


def chosen_rows(indices, Py_ssize_t count):
    """Returns the rows that a user's `indices` name, among `count`: None for all, one, or several.

    Raises ValueError for a row that is unknown or named twice, and for anything but integers.
    """
    if indices is None:
        return list(range(count))
    given = indices.tolist() if hasattr(indices, "tolist") else indices
    cdef list rows = list(given) if hasattr(given, "__iter__") else [given]
    cdef bint ascend = True  # which shows without hashing that no row is named twice
    cdef Py_ssize_t place
    for place, row in enumerate(rows):
        if type(row) is not int:
            row = row.tolist() if hasattr(row, "tolist") else row
            if type(row) is bool or not hasattr(row, "__index__"):
                raise ValueError(f"envs are named by integers, not by {indices!r}. For a mask, "
                                 "use np.flatnonzero")
            rows[place] = row = operator.index(row)
        if not 0 <= row < count:
            raise ValueError(f"there is no env {row}: the ids are 0 to {count - 1}")
        ascend &= place == 0 or rows[place - 1] < row
    if not ascend and len(set(rows)) < len(rows):
        raise ValueError(f"env {Counter(rows).most_common(1)[0][0]} is named twice")
    return rows


cdef class EnvRecords:
    """The map from rows to envs, and each env's record. `shares` lists each worker's envs."""

    def __init__(self, shares, Py_ssize_t rows):
        cdef Py_ssize_t env
        self.rows, self.errors = rows, {}
        self.envs = self.counts[<int>IDLE] = sum(map(len, shares))
        self.records = <EnvRecord*>PyMem_Calloc(self.envs + 1, sizeof(EnvRecord))
        self.env_at = <int32_t*>PyMem_Calloc(self.envs, sizeof(int32_t))
        self.firsts = <int32_t*>PyMem_Calloc(self.envs + 1, sizeof(int32_t))
        if self.records == NULL or self.env_at == NULL or self.firsts == NULL:
            raise MemoryError()
        self.set_sizes(None)
        self.records[self.envs].previous = self.records[self.envs].next = self.envs
        for worker, share in enumerate(shares):
            for env in share:
                self.records[env].worker = worker
                self.records[env].row = self.env_at[env] = env

    def __dealloc__(self):
        PyMem_Free(self.records)
        PyMem_Free(self.env_at)
        PyMem_Free(self.firsts)

    @property
    def closed(self):
        return self.queues is None

    def open_trays(self, trays):
        open_queues(self).block.open_trays(trays)

    def env_of(self, row):
        return env_in(self, self.checked([row]), 0)

    def has_been_reset(self):
        cdef Py_ssize_t row
        return all([self.records[self.env_at[row]].age != NEVER_RESET for row in range(self.rows)])

    def episode(self, Py_ssize_t env):
        """Returns whether the env's episode has ended, and whether it is at its start.

        Returns None if the env has none: it was never reset, or a step of it has failed since.
        """
        cdef EnvRecord* record = self.records + env
        if record.age == NEVER_RESET or record.broken:
            return None
        return record.ended != 0, record.age == AT_START

    def in_rollout(self):
        """Whether any pending steps are a rollout's: it is under way, or has left them carried."""
        return self.is_rolling or self.carry is not None

    def find(self, str condition, which=None):
        """Returns the rows whose env meets `condition`.

        `which` is a number k for the first k such rows, a list to look only among those rows, or
        None for all. The conditions are:

        "pending": the env has a command whose outcome is still to be taken.
        "step", "reset", "call": the env is pending, with that kind of command.
        "ready": the env has an outcome. These rows come in the order of `take_each`.
        "error": the env has an outcome whose kind is ERROR.
        "ended": the env's episode is over.
        "broken": a step or reset of the env has failed or was dropped, and no reset has followed.
        "steppable": the env is idle in the middle of an episode.
        "valid": the row's result that was taken last is a real transition.
        "restarting": the env has been restarted, and not been reset since.
        """
        cdef Condition wanted = CONDITIONS[condition]
        cdef list found = [], among = self.checked(which) if type(which) is list else None
        cdef Py_ssize_t most = self.envs if which is None or among is not None else which
        cdef Py_ssize_t place, env
        open_queues(self)
        if wanted != IS_READY and wanted != IS_ERROR:
            for place in range(count_of(self, among)):
                env = env_in(self, among, place)
                if len(found) < most and meets(self.records + env, wanted):
                    found.append(self.records[env].row)
            return found
        for env in self.errors:
            found.append(self.records[env].row)
        env = self.records[self.envs].next if wanted == IS_READY else self.envs
        while env != self.envs and len(found) < most:
            found.append(self.records[env].row)
            env = self.records[env].next
        if among is None:
            return found[:most]
        chosen = set(among)
        return [each for each in found if each in chosen]

    cdef int set_sizes(self, list sizes) except -1:
        cdef Py_ssize_t row
        for row in range(self.envs):
            self.firsts[row + 1] = self.firsts[row] + (1 if sizes is None else sizes[row])
        self.sizes = sizes
        return 0

    cdef list checked(self, list rows):
        """Guards the table's memory. What users have named has already passed `chosen_rows`."""
        for row in rows or ():
            if type(row) is not int or not 0 <= <Py_ssize_t>row < self.envs:
                raise IndexError(row)
        return rows

    cdef int refuse_out_of_turn(self, bint is_step) except -1:
        """Raises unless rows that go in lockstep may now be sent steps, or other commands."""
        if self.is_rolling:
            raise AlreadyPendingCallError(
                "a rollout is under way, and until it returns the envs take no other call",
                "rollout")
        if is_step and self.carry is not None:
            raise AlreadyPendingCallError(
                "the last rollout has left steps under way. Call rollout() again, which without "
                "total_steps leaves none, or call reset() to drop them", "rollout")
        for name in filter(self.find, ("step", "reset", "call")):
            raise AlreadyPendingCallError(
                f"a call to {name} is still pending. After Ctrl-C, reset() drops it. A signal "
                "handler runs in the middle of it, and should only set a flag", name)
        if outstanding(self):  # a spare's call
            raise AlreadyPendingCallError("a call is still pending", "call")
        return 0

    cdef int raise_closed(self) except -1:
        raise ClosedEnvironmentError(self.closed_because)


cdef inline bint meets(const EnvRecord* record, Condition condition) noexcept:
    if condition == IS_ENDED:
        return record.ended
    if condition == IS_VALID:
        return record.valid
    if condition == IS_RESTARTING:
        return record.restarting
    if condition == IS_BROKEN:
        return record.broken
    if condition == IS_STEPPABLE:
        return not (is_pending(record) or record.ended or record.broken)
    return is_pending(record) and (
        condition == IS_PENDING
        or condition == (IS_STEP if record.op == STEP else IS_CALL if record.op == CALL
                         else IS_RESET))
