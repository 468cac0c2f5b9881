"""Turns replies into what the caller returns.

Reading a reply changes neither its mailbox nor the env's status, so it can be repeated.
"""
import pickle
from types import MappingProxyType

import numpy as np

from shmvec.errors import TransportError, blame
from shmvec.native.infos import merge_dicts

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.string cimport memcpy

from shmvec.native.arrays cimport new_array
from shmvec.native.codec cimport Codec
from shmvec.native.control_block cimport (CALL, IN_AREA, LOST, RESULT, ControlBlock, Mailbox,
                                          open_reply)
from shmvec.native.infos cimport merge_infos
from shmvec.native.message cimport Cell, after, body_of, unpack
from shmvec.native.slots cimport SlotRing

cnp.import_array()

cdef cnp.dtype FLOAT64 = np.dtype(np.float64), BOOL = np.dtype(np.bool_)
cdef object NO_RESTARTS = MappingProxyType({})


@cython.final
cdef class Outcome:
    """How one env's command has ended. `kind` tells what `value` is.

    RESULT or LOST: `value` is the observation, or what a call has returned. The outcome of a step
        or a reset also has the reward, the flags and the info.
    FLAGGED: `value` is all that the env returned.
    ERROR: `value` is the exception. If a same-step autoreset has failed, `ending` is the result of
        the step before it.
    """

    def __init__(self, env, op, kind, value):
        self.env, self.op, self.kind, self.value = env, op, kind, value


@cython.final
cdef class Restart:
    """Says that an env was restarted before a reply, and why.

    If `lost`, the env did not take this step: the reply stands in for the step that failed.
    """

    def __init__(self, cause, lost):
        self.cause, self.lost = cause, lost

    def tell(self, dict info):
        """Adds `restarted` and `restart_cause` to an info, for users to read."""
        info.update(restarted=True, restart_cause=self.cause)
        if self.lost and type(info.get("final_info")) is dict:
            info["final_info"].update(restarted=True, restart_cause=self.cause)


@cython.final
cdef class ReplyReader:
    """Reads replies from the mailboxes and the slots, as a batch or one by one.

    With `merging`, a batch's infos are Gymnasium's columns and masks. Otherwise they are a list.
    """

    def __init__(self, ControlBlock block not None, Codec codec not None, SlotRing ring not None,
                 merging, reward_shape):
        self.block = block
        self.codec = codec
        self.ring = ring
        self.merging = merging
        self.reward_shape = reward_shape
        self.packed_backups = {}
        self.envs = <Py_ssize_t*>PyMem_Calloc(codec.n, sizeof(Py_ssize_t))
        self.rows = <Py_ssize_t*>PyMem_Calloc(codec.n, sizeof(Py_ssize_t))
        self.infos = <const Cell**>PyMem_Calloc(codec.n, sizeof(Cell*))
        if self.envs == NULL or self.rows == NULL or self.infos == NULL:
            raise MemoryError()

    def __dealloc__(self):
        PyMem_Free(self.envs)
        PyMem_Free(self.rows)
        PyMem_Free(self.infos)

    cdef tuple read_batch(self, list envs, int slot, dict causes):
        """Returns (observations, rewards, terminations, truncations, infos, restarts) of `envs`.

        If `envs` is None, the batch has all envs, and its large leaves can view the slot. The rows
        of chosen envs are always copied. `causes` maps each restarted env to the cause, and
        `restarts` maps that env's row to a Restart.
        """
        cdef cnp.npy_intp row, count = self.codec.n if envs is None else len(envs)
        cdef cnp.ndarray rewards = (new_array(FLOAT64, 1, &count) if self.reward_shape is None
                                    else np.empty((count, *self.reward_shape), np.float32))
        cdef cnp.ndarray terminations = new_array(BOOL, 1, &count)
        cdef cnp.ndarray truncations = new_array(BOOL, 1, &count)
        cdef Mailbox* mailbox
        cdef const Cell* reward
        cdef list keep = [], packed = None
        for row in range(count):
            mailbox = open_row(self, row, row if envs is None else envs[row], keep)
            if self.reward_shape is None:
                (<double*>cnp.PyArray_DATA(rewards))[row] = mailbox.reward
            else:
                reward, self.infos[row] = self.infos[row], after(self.infos[row])
                memcpy(cnp.PyArray_BYTES(rewards) + row * reward.size, body_of(reward), reward.size)
            cnp.PyArray_BYTES(terminations)[row] = mailbox.terminated
            cnp.PyArray_BYTES(truncations)[row] = mailbox.truncated
        if self.codec.packed_paths:
            packed = [packed_leaves(self, row) for row in range(count)]
        if envs is None:
            observations = self.codec.read_batch(
                self.ring.address(slot), self.ring.lease(slot), packed)
        else:
            observations = self.codec.read_rows(self.ring.address(slot), self.rows, count, packed)
        restarts = find_restarts(self, count, causes) if causes else NO_RESTARTS
        if self.merging and restarts is NO_RESTARTS:
            infos = merge_infos(self.infos, count, self.envs, "info")
            return observations, rewards, terminations, truncations, infos, restarts
        each = [unpacked(self.envs[row], self.infos[row], "info") for row in range(count)]
        if restarts is not NO_RESTARTS:
            for place, restart in restarts.items():
                restart.tell(each[place])
        infos = merge_dicts(each) if self.merging else each
        return observations, rewards, terminations, truncations, infos, restarts

    cdef Outcome read_one(self, Py_ssize_t env, str cause):
        cdef list keep = []
        cdef Mailbox* mailbox = open_row(self, 0, env, keep)
        cdef Outcome outcome = Outcome.__new__(Outcome)
        cdef const Cell* reward = self.infos[0]
        if self.reward_shape is None:
            outcome.reward = mailbox.reward
        else:
            outcome.reward = rewards = np.empty(self.reward_shape, np.float32)
            memcpy(cnp.PyArray_DATA(rewards), body_of(reward), reward.size)
            self.infos[0] = after(reward)
        packed = packed_leaves(self, 0) if self.codec.packed_paths else None
        outcome.env, outcome.op, outcome.kind = env, mailbox.op, mailbox.kind
        outcome.value = (
            self.area_codec.read_row(self.area, mailbox.row, packed) if mailbox.slot == IN_AREA
            else self.codec.read_row(self.ring.address(mailbox.slot), mailbox.row, packed))
        outcome.terminated = mailbox.terminated
        outcome.truncated = mailbox.truncated
        outcome.info = unpacked(env, self.infos[0], "info")
        if cause is not None:
            outcome.restart = Restart(cause, mailbox.kind == LOST)
            outcome.restart.tell(outcome.info)
        return outcome

    cdef bytes keep_packed(self, Py_ssize_t env, const Cell* cell):
        """Returns a copy of the cell that holds an observation's leaves without a column.

        If the observation has a backup, the copy is also kept as part of that backup.
        """
        cdef bytes packed = (<char*>cell)[:<char*>after(cell) - <char*>cell]
        if self.block.mailbox(env).backup:
            self.packed_backups[env, self.block.mailbox(env).backup] = packed
        return packed

    cdef read_backup(self, Py_ssize_t env, int backup):
        cdef bytes raw = self.packed_backups.get((env, backup))
        packed = None if raw is None else unpack(<Cell*><char*>raw)
        return self.codec.read_row(self.ring.address(backup), env, packed)


cdef Outcome read_result(ControlBlock block, Py_ssize_t env, str name):
    cdef list keep = []
    pickled = unpack(open_reply(block, block.mailbox(env), keep))
    keep.clear()
    try:
        return Outcome(env, CALL, RESULT, pickle.loads(pickled))
    except Exception as error:
        raise unreadable(env, name, error) from error


cdef find_restarts(ReplyReader self, Py_ssize_t count, dict causes):
    cdef Py_ssize_t row
    return {
        row: Restart(causes[self.envs[row]], self.block.mailbox(self.envs[row]).kind == LOST)
        for row in range(count) if self.envs[row] in causes} or NO_RESTARTS


cdef inline Mailbox* open_row(ReplyReader self, Py_ssize_t row, Py_ssize_t env,
                              list keep) except NULL:
    cdef Mailbox* mailbox = self.block.mailbox(env)
    self.envs[row] = env
    self.rows[row] = mailbox.row
    self.infos[row] = open_reply(self.block, mailbox, keep)
    return mailbox


cdef packed_leaves(ReplyReader self, Py_ssize_t row):
    cdef Py_ssize_t env = self.envs[row]
    cdef const Cell* cell = after(self.infos[row])
    if self.block.mailbox(env).backup:
        self.keep_packed(env, cell)
    return unpacked(env, cell, "observation")


cdef unpacked(Py_ssize_t env, const Cell* cell, str what):
    try:
        return unpack(cell)
    except Exception as error:
        raise unreadable(env, what, error) from error


cdef unreadable(Py_ssize_t env, str what, error):
    return blame(TransportError(f"env {env}: {what} cannot be unpickled: {error}"), env)
