"""Turns replies into what the caller returns. Reading changes nothing, so it can be repeated."""
import pickle

import numpy as np

from shmvec.errors import TransportError

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.string cimport memcpy

from shmvec.native.arrays cimport new_array
from shmvec.native.codec cimport Codec
from shmvec.native.control_block cimport CALL, ControlBlock, Mailbox, open_message
from shmvec.native.infos cimport merge_infos
from shmvec.native.message cimport Cell, after, body_of, unpack
from shmvec.native.slots cimport SlotRing

cnp.import_array()

cdef cnp.dtype FLOAT64 = np.dtype(np.float64), BOOL = np.dtype(np.bool_)


@cython.final
cdef class Reply:
    """One env's answer to a command. That to a call has only `env`, `op` and `value`."""


@cython.final
cdef class ReplyReader:
    """Without `merging`, a batch's infos are a list."""

    def __init__(self, ControlBlock block not None, Codec codec not None, SlotRing ring not None,
                 merging, reward_shape):
        self.block = block
        self.codec = codec
        self.ring = ring
        self.merging = merging
        self.reward_shape = reward_shape
        self.packed_backups = {}
        self.envs = <Py_ssize_t*>PyMem_Calloc(codec.n, sizeof(Py_ssize_t))
        self.infos = <const Cell**>PyMem_Calloc(codec.n, sizeof(Cell*))
        if self.envs == NULL or self.infos == NULL:
            raise MemoryError()

    def __dealloc__(self):
        PyMem_Free(self.envs)
        PyMem_Free(self.infos)

    cdef tuple read_batch(self, list envs, int slot):
        """(observations, rewards, terminations, truncations, infos) of `envs`, or of all.

        A batch of all views its slot; chosen rows are copied.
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
            observations = self.codec.read_rows(self.ring.address(slot), self.envs, count, packed)
        if self.merging:
            infos = merge_infos(self.infos, count, self.envs, "info")
        else:
            infos = [unpacked(self.envs[row], self.infos[row], "info") for row in range(count)]
        return observations, rewards, terminations, truncations, infos

    cdef Reply read_one(self, Py_ssize_t env):
        cdef list keep = []
        cdef Mailbox* mailbox = open_row(self, 0, env, keep)
        cdef Reply reply = Reply.__new__(Reply)
        packed = packed_leaves(self, 0) if self.codec.packed_paths else None
        reply.env = env
        reply.op = mailbox.op
        reply.value = self.codec.read_row(self.ring.address(mailbox.slot), env, packed)
        reply.reward = mailbox.reward
        reply.terminated = mailbox.terminated
        reply.truncated = mailbox.truncated
        reply.info = unpacked(env, self.infos[0], "info")
        return reply

    cdef read_backup(self, Py_ssize_t env, int backup):
        cdef bytes raw = self.packed_backups.get((env, backup))
        packed = None if raw is None else unpack(<Cell*><char*>raw)
        return self.codec.read_row(self.ring.address(backup), env, packed)


cdef Reply read_result(ControlBlock block, Py_ssize_t env, str name):
    cdef list keep = []
    cdef Reply reply = Reply.__new__(Reply)
    reply.env = env
    reply.op = CALL
    pickled = unpack(open_message(block, block.mailbox(env), keep))
    keep.clear()
    try:
        reply.value = pickle.loads(pickled)
    except Exception as error:
        raise TransportError(f"env {env}: {name} cannot be unpickled: {error}") from error
    return reply


cdef inline Mailbox* open_row(ReplyReader self, Py_ssize_t row, Py_ssize_t env,
                              list keep) except NULL:
    cdef Mailbox* mailbox = self.block.mailbox(env)
    self.envs[row] = env
    self.infos[row] = open_message(self.block, mailbox, keep)
    return mailbox


cdef packed_leaves(ReplyReader self, Py_ssize_t row):
    cdef Py_ssize_t env = self.envs[row]
    cdef const Cell* cell = after(self.infos[row])
    cdef int backup = self.block.mailbox(env).backup
    if backup:
        self.packed_backups[env, backup] = (<char*>cell)[:<char*>after(cell) - <char*>cell]
    return unpacked(env, cell, "observation")


cdef unpacked(Py_ssize_t env, const Cell* cell, str what):
    try:
        return unpack(cell)
    except Exception as error:
        raise TransportError(f"env {env}: {what} cannot be unpickled: {error}") from error
