"""Turns the replies to steps and resets into what the caller returns."""
import numpy as np

from shmvec.errors import TransportError

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free

from shmvec.native.arrays cimport new_array
from shmvec.native.control_block cimport REPEAT, Mailbox
from shmvec.native.codec cimport Codec
from shmvec.native.env_table cimport READY, Dispatcher, Ticket
from shmvec.native.infos cimport merge_infos
from shmvec.native.message cimport Cell, after, unpack

cnp.import_array()

cdef cnp.dtype FLOAT64 = np.dtype(np.float64), BOOL = np.dtype(np.bool_)


@cython.final
cdef class Collector:
    def __init__(self, Dispatcher dispatcher not None, Codec codec not None, smallest_view):
        self.dispatcher = dispatcher
        self.board = dispatcher.board
        self.ring = dispatcher.ring
        self.codec = codec
        self.smallest_view = smallest_view
        self.spare_loose = {}
        self.envs = <Py_ssize_t*>PyMem_Calloc(codec.n, sizeof(Py_ssize_t))
        self.infos = <const Cell**>PyMem_Calloc(codec.n, sizeof(Cell*))
        if self.envs == NULL or self.infos == NULL:
            raise MemoryError()

    def __dealloc__(self):
        PyMem_Free(self.envs)
        PyMem_Free(self.infos)

    cpdef tuple batch(self, list envs=None, bint merge=True):
        """(observations, rewards, terminations, truncations, infos) of `envs`, or of all.

        A batch of all views its slot; chosen rows are copied. Without `merge`, infos is a list.
        """
        cdef cnp.npy_intp row, count = self.codec.n if envs is None else len(envs)
        cdef cnp.ndarray rewards = new_array(FLOAT64, 1, &count)
        cdef cnp.ndarray terminations = new_array(BOOL, 1, &count)
        cdef cnp.ndarray truncations = new_array(BOOL, 1, &count)
        cdef Mailbox* mailbox
        cdef list keep = [], packed = None
        for row in range(count):
            mailbox = self.take(row, row if envs is None else envs[row], keep)
            (<double*>cnp.PyArray_DATA(rewards))[row] = mailbox.reward
            cnp.PyArray_BYTES(terminations)[row] = mailbox.terminated
            cnp.PyArray_BYTES(truncations)[row] = mailbox.truncated
        if self.codec.packed_paths:
            packed = [self.unpacked(row, after(self.infos[row]), "observation")
                     for row in range(count)]
        cdef int slot = self.dispatcher.slot
        if envs is None:
            observations = self.codec.read_batch(
                self.ring.address(slot), self.ring.lease(slot), self.smallest_view, packed)
        else:
            observations = self.codec.read_rows(self.ring.address(slot), self.envs, count, packed)
        if merge:
            infos = merge_infos(self.infos, count, self.envs, "info")
        else:
            infos = [self.unpacked(row, self.infos[row], "info") for row in range(count)]
        return observations, rewards, terminations, truncations, infos

    def single(self, Py_ssize_t env):
        """(observation, reward, terminated, truncated, info) of one env."""
        cdef list keep = []
        cdef Mailbox* mailbox = self.take(0, env, keep)
        packed = None
        if self.codec.packed_paths:
            packed = self.unpacked(0, after(self.infos[0]), "observation")
        return (self.codec.read_row(self.ring.address(mailbox.slot), env, packed), mailbox.reward,
                mailbox.terminated != 0, mailbox.truncated != 0,
                self.unpacked(0, self.infos[0], "info"))

    def last_good(self, Py_ssize_t env):
        """[the env's last collected observation], or [] if it has none.

        It comes from a spare slot, which the user cannot edit and no command in flight writes to.
        """
        cdef int spare = self.dispatcher.tickets[env].spare
        if not spare:
            return []
        cdef bytes raw = self.spare_loose.get(env)
        packed = None if raw is None else unpack(<Cell*><char*>raw)
        return [self.codec.read_row(self.ring.address(spare), env, packed)]

    cdef Mailbox* take(self, Py_ssize_t row, Py_ssize_t env, list keep) except NULL:
        cdef Ticket* ticket = self.dispatcher.tickets + env
        cdef Mailbox* mailbox = self.board.mailbox(env)
        cdef const Cell* packed
        if ticket.state != READY:
            raise RuntimeError(f"env {env} has no reply to collect")
        self.dispatcher.release(env)
        self.envs[row] = env
        self.infos[row] = self.board.open_message(env, keep)
        if ticket.op != REPEAT:
            ticket.ended = mailbox.terminated or mailbox.truncated
        ticket.spare = mailbox.spare
        if mailbox.spare and self.codec.packed_paths:
            packed = after(self.infos[row])
            self.spare_loose[env] = (<char*>packed)[:<char*>after(packed) - <char*>packed]
        return mailbox

    cdef unpacked(self, Py_ssize_t row, const Cell* cell, str what):
        try:
            return unpack(cell)
        except Exception as error:
            raise TransportError(
                f"env {self.envs[row]}: {what} cannot be unpickled: {error}") from error
