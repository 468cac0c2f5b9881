"""Turns replies into what the caller returns.

Reading a reply changes neither its mailbox nor the env's status, so it can be repeated.
"""
import pickle
from types import MappingProxyType

import numpy as np

from shmvec.errors import TransportError, blame
from shmvec.native.infos import merge_dicts
from shmvec.native.joins import BY_ROW, join_infos, join_lists, split_info

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport uint8_t
from libc.string cimport memcpy

from shmvec.native.arrays cimport new_array
from shmvec.native.codec cimport Codec
from shmvec.native.control_block cimport (CALL, ERROR, IN_AREA, LOST, RESULT, ControlBlock,
                                          Mailbox, open_reply)
from shmvec.native.infos cimport merge_infos
from shmvec.native.message cimport Cell, after, body_of, copy_of, unpack
from shmvec.native.records cimport EnvRecords, count_of, open_queues, size_of
from shmvec.native.slots cimport SlotRing
from shmvec.native.spans cimport TERMINATION, TRANSITION, TRUNCATION, store_mark

cnp.import_array()

cdef cnp.dtype FLOAT64 = np.dtype(np.float64), BOOL = np.dtype(np.bool_)
cdef object NO_RESTARTS = MappingProxyType({})


@cython.final
cdef class Outcome:
    """How one row's command has ended. `kind` tells what `value` is.

    RESULT or LOST: `value` is the observation, or what a call has returned. The outcome of a step
        or a reset also has the reward, the flags and the info.
    ERROR: `value` is the exception. If a same-step autoreset has failed, `ending` is the result of
        the step before it.

    A batched env's step has only `steps`, with the five results of each row of the user's batch.
    """

    def __init__(self, row, op, value, kind=ERROR):
        self.row, self.op, self.value, self.kind = row, op, value, kind


@cython.final
cdef class Restart:
    """Says that an env was restarted before a reply, and why.

    If `lost`, the env did not take this step: the reply stands in for the step that failed.
    """

    def __init__(self, cause, lost):
        self.cause, self.lost = cause, lost

    def tell(self, dict info):
        """Adds `restarted` and `restart_cause` to an info, for users to read."""
        for each in info.get(BY_ROW, (info,)):
            each.update(restarted=True, restart_cause=self.cause)
            if self.lost and type(each.get("final_info")) is dict:
                each["final_info"].update(restarted=True, restart_cause=self.cause)


@cython.final
cdef class ReplyReader:
    """Reads replies from the mailboxes and the slots, as a batch or one by one.

    With `merging`, a batch's infos are Gymnasium's columns and masks. Otherwise they are a list.
    """

    def __init__(self, EnvRecords table, Codec codec not None, SlotRing ring not None, merging,
                 reward_shape):
        self.table, self.block = table, open_queues(table).block
        self.codec = codec
        self.ring = ring
        self.merging = merging
        self.reward_shape = reward_shape
        self.has_reward_cell = reward_shape is not None or table.sizes is not None
        self.marks = None if table.sizes is None else bytearray(codec.n)
        self.packed_backups = {}
        self.rows = <Py_ssize_t*>PyMem_Calloc(codec.n, sizeof(Py_ssize_t))
        self.targets = <Py_ssize_t*>PyMem_Calloc(codec.n, sizeof(Py_ssize_t))
        self.infos = <const Cell**>PyMem_Calloc(codec.n, sizeof(Cell*))
        if self.rows == NULL or self.targets == NULL or self.infos == NULL:
            raise MemoryError()

    def __dealloc__(self):
        PyMem_Free(self.rows)
        PyMem_Free(self.targets)
        PyMem_Free(self.infos)

    def valid(self):
        """For each row of the user's batch, whether its last result is a real transition."""
        valid = np.zeros(self.table.rows, bool)
        valid[self.table.find("valid")] = True
        if self.marks is None:
            return valid
        marks = np.frombuffer(self.marks, np.uint8)
        return valid.repeat(self.table.sizes) & (marks & TRANSITION != 0)

    cdef tuple read_batch(self, list rows, int slot, dict causes):
        """Returns (observations, rewards, terminations, truncations, infos, restarts) of `rows`.

        If `rows` is None, the batch has all rows, and its large leaves can view the slot. Chosen
        rows are always copied. `causes` maps each restarted row to the cause, and `restarts` maps
        that row's place in the batch to a Restart.
        """
        if self.marks is not None:
            return read_spans(self, slot, causes)
        cdef cnp.npy_intp place, count = count_of(self.table, rows)
        cdef cnp.ndarray rewards = new_rewards(self, count)
        cdef cnp.ndarray terminations = new_array(BOOL, 1, &count)
        cdef cnp.ndarray truncations = new_array(BOOL, 1, &count)
        cdef Reply reply
        cdef list keep = [], packed = None
        for place in range(count):
            self.rows[place] = place if rows is None else <Py_ssize_t>rows[place]
            decode(self, self.rows[place], keep, &reply)
            store_numbers(&reply, place, rewards, terminations, truncations)
            self.targets[place], self.infos[place] = reply.mailbox.row, reply.info
        if self.codec.packed_paths:
            packed = [packed_leaves(self, self.rows[i], self.infos[i]) for i in range(count)]
        cdef char* start = self.ring.address(slot)
        if rows is None:
            observations = self.codec.read_batch(start, self.ring.lease(slot), packed)
        else:
            observations = self.codec.read_rows(start, self.targets, count, packed)
        restarts = find_restarts(self, count, causes) if causes else NO_RESTARTS
        if self.merging and restarts is NO_RESTARTS:
            infos = merge_infos(self.infos, count, self.rows, "info", False)
            return observations, rewards, terminations, truncations, infos, restarts
        each = [unpacked(self.rows[place], self.infos[place], "info") for place in range(count)]
        if restarts is not NO_RESTARTS:
            for place, restart in restarts.items():
                restart.tell(each[place])
        infos = merge_dicts(each) if self.merging else each
        return observations, rewards, terminations, truncations, infos, restarts

    cdef Outcome read_one(self, Py_ssize_t row, str cause):
        cdef list keep = []
        cdef Reply reply
        decode(self, row, keep, &reply)
        cdef const Mailbox* mailbox = reply.mailbox
        cdef Outcome outcome = Outcome.__new__(Outcome)
        outcome.row, outcome.op, outcome.kind = row, mailbox.op, mailbox.kind
        if self.marks is not None:
            outcome.steps = read_steps(self, row, &reply)
            return outcome
        outcome.reward = mailbox.reward if reply.rewards == NULL else np.frombuffer(
            bytearray(body_of(reply.rewards)[:reply.rewards.size]), np.float32
        ).reshape(self.reward_shape)
        outcome.terminated, outcome.truncated = mailbox.terminated, mailbox.truncated
        packed = packed_leaves(self, row, reply.info) if self.codec.packed_paths else None
        outcome.value = (
            self.area_codec.read_row(self.area, mailbox.row, packed) if mailbox.slot == IN_AREA
            else self.codec.read_row(self.ring.address(mailbox.slot), mailbox.row, packed))
        outcome.info = unpacked(row, reply.info, "info")
        if cause is not None:
            outcome.restart = Restart(cause, mailbox.kind == LOST)
            outcome.restart.tell(outcome.info)
        return outcome

    cdef const uint8_t* read_marks(self, Py_ssize_t row, const Reply* reply) noexcept:
        """Returns the marks in a batched env's reply, and keeps them for `valid`."""
        cdef Py_ssize_t count = size_of(self.table, row)
        return <uint8_t*>memcpy(<char*>self.marks + self.table.firsts[row],
                                body_of(reply.rewards) + reply.rewards.size - count, count)

    cdef void store_span(self, Py_ssize_t row, const Reply* reply, Py_ssize_t place,
                         cnp.ndarray rewards, cnp.ndarray terminations,
                         cnp.ndarray truncations) noexcept:
        """As `store_numbers`, for all rows of a batched env, from entry `place` on."""
        cdef Py_ssize_t count = size_of(self.table, row), nbytes = reply.rewards.size - count
        cdef const uint8_t* marks = self.read_marks(row, reply)
        memcpy(cnp.PyArray_BYTES(rewards) + nbytes // count * place, body_of(reply.rewards), nbytes)
        store_mark(marks, count, TERMINATION, cnp.PyArray_BYTES(terminations) + place)
        store_mark(marks, count, TRUNCATION, cnp.PyArray_BYTES(truncations) + place)

    cdef bytes keep_packed(self, Py_ssize_t row, const Cell* info):
        """Returns a copy of the cell after `info`, with the observation's leaves without a column.

        If the observation has a backup, the copy is also kept as part of that backup.
        """
        cdef bytes packed = copy_of(after(info))
        if mailbox_of(self, row).backup:
            self.packed_backups[row, mailbox_of(self, row).backup] = packed
        return packed

    cdef read_backup(self, Py_ssize_t row, int backup):
        cdef bytes raw = self.packed_backups.get((row, backup))
        packed = None if raw is None else unpack(<Cell*><char*>raw)
        if self.marks is None:
            return self.codec.read_row(self.ring.address(backup), row, packed)
        cdef cnp.ndarray rows = np.arange(
            self.table.firsts[row], self.table.firsts[row + 1], dtype=np.intp)
        return self.codec.read_rows(self.ring.address(backup), <Py_ssize_t*>cnp.PyArray_DATA(rows),
                                    len(rows), packed and list(packed))


cdef inline cnp.ndarray new_rewards(ReplyReader self, cnp.npy_intp count):
    if self.reward_shape is None:
        return new_array(FLOAT64, 1, &count)
    return np.empty((count, *self.reward_shape), np.float32)


cdef tuple read_spans(ReplyReader self, int slot, dict causes):
    """`read_batch` for batched envs, which are always read together."""
    cdef cnp.npy_intp row, count = self.codec.n
    cdef cnp.ndarray rewards = new_rewards(self, count)
    cdef cnp.ndarray terminations = new_array(BOOL, 1, &count)
    cdef cnp.ndarray truncations = new_array(BOOL, 1, &count)
    cdef Reply reply
    cdef list keep = [], infos = [], packed = [] if self.codec.packed_paths else None
    cdef dict restarts = {}
    for row in range(self.table.rows):
        decode(self, row, keep, &reply)
        self.store_span(row, &reply, self.table.firsts[row], rewards, terminations, truncations)
        infos.append(unpacked(row, reply.info, "info"))
        if packed is not None:
            packed += packed_leaves(self, row, reply.info)
        if row in causes:
            restart = Restart(causes[row], reply.mailbox.kind == LOST)
            restart.tell(infos[row])
            restarts |= dict.fromkeys(range(self.table.firsts[row], self.table.firsts[row + 1]),
                                      restart)
    joined = (join_infos if self.merging else join_lists)(infos, self.table.sizes)
    observations = self.codec.read_batch(self.ring.address(slot), self.ring.lease(slot), packed)
    return observations, rewards, terminations, truncations, joined, restarts


cdef dict read_steps(ReplyReader self, Py_ssize_t row, const Reply* reply):
    """Takes a batched env's reply apart, row by row. Only a failure's salvage needs this."""
    cdef Py_ssize_t place, count = size_of(self.table, row)
    cdef bint in_area = reply.mailbox.slot == IN_AREA
    cdef Codec codec = self.area_codec if in_area else self.codec
    cdef char* batch = self.area if in_area else self.ring.address(reply.mailbox.slot)
    rewards, (terminations, truncations) = new_rewards(self, count), np.empty((2, count), bool)
    self.store_span(row, reply, 0, rewards, terminations, truncations)
    packed = packed_leaves(self, row, reply.info) if self.codec.packed_paths else [None] * count
    infos = split_info(unpacked(row, reply.info, "info"), count)
    return {
        self.table.firsts[row] + place: (
            codec.read_row(batch, reply.mailbox.row + place, packed[place]),
            rewards[place], terminations[place], truncations[place], infos[place])
        for place in range(count)}


cdef Outcome read_result(EnvRecords table, Py_ssize_t row, str name):
    cdef ControlBlock block = open_queues(table).block
    cdef list keep = []
    pickled = unpack(open_reply(block, block.mailbox(table.env_at[row]), keep))
    keep.clear()
    try:
        return Outcome(row, CALL, pickle.loads(pickled), RESULT)
    except Exception as error:
        raise unreadable(row, name, error) from error


cdef find_restarts(ReplyReader self, Py_ssize_t count, dict causes):
    cdef Py_ssize_t place
    return {
        place: Restart(causes[self.rows[place]], mailbox_of(self, self.rows[place]).kind == LOST)
        for place in range(count) if self.rows[place] in causes} or NO_RESTARTS


cdef packed_leaves(ReplyReader self, Py_ssize_t row, const Cell* info):
    if mailbox_of(self, row).backup:
        self.keep_packed(row, info)
    return unpacked(row, after(info), "observation")


cdef unpacked(Py_ssize_t row, const Cell* cell, str what):
    try:
        return unpack(cell)
    except Exception as error:
        raise unreadable(row, what, error) from error


cdef unreadable(Py_ssize_t row, str what, error):
    return blame(TransportError(f"env {row}: {what} cannot be unpickled: {error}"), row)
