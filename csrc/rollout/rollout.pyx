"""Runs one rollout: gives ready envs to the policy, and stores each step in the rollout's columns.

Step t of env e is cell `t * envs + e` of each column. The observations are in the rollout's area.
The observation on which a step's action was chosen is in the row with the cell's number. The
observation that the step returned is `envs` rows further on.
"""
import copy
import pickle

import numpy as np
from gymnasium.error import ResetNeeded

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from shmvec.native.areas cimport AreaLease
from shmvec.native.arrays cimport new_array
from shmvec.native.codec cimport Codec
from shmvec.native.control_block cimport LOST
from shmvec.native.env_table cimport EnvTable
from shmvec.native.infos cimport merge_infos
from shmvec.native.message cimport Cell, MessageWriter, after, unpack
from shmvec.native.pacer cimport Pacer
from shmvec.native.records cimport AT_START, NEVER_RESET, READY
from shmvec.native.replies cimport (Reply, ReplyReader, Restart, decode, mailbox_of, store_numbers,
                                    unpacked)
from shmvec.native.schedule cimport Rows, Schedule
from shmvec.native.wait cimport store_release


cdef extern from "Python.h":
    char* PyByteArray_AS_STRING(bytearray array)
    int PyByteArray_Resize(bytearray array, Py_ssize_t size) except -1

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64), BOOL = np.dtype(np.bool_)


@cython.final
cdef class RolloutRun(Schedule):
    """One rollout, with `steps` steps of each env.

    `codec` is for the observations of the whole rollout. `action_leaves` has the layout's node for
    each leaf of the action space.
    """
    cdef object policy, to_arrays
    cdef EnvTable table
    cdef list action_leaves
    cdef Codec codec
    cdef AreaLease lease
    cdef Py_ssize_t steps
    cdef bint has_small_batches
    cdef char[::1] starts               # by env: whether its observation starts an episode
    cdef readonly cnp.ndarray done      # by env: how many steps it has finished
    cdef readonly cnp.ndarray sent      # by env: how many steps it may have been sent
    # The columns, by cell.
    cdef readonly list actions          # a column for each leaf
    cdef readonly cnp.ndarray rewards, terminations, truncations, lost
    cdef int64_t[::1] info_offsets      # where the cell's info is in `infos`; -1 if it is empty
    cdef bytearray infos                # the infos end to end, as the workers have packed them
    cdef Py_ssize_t infos_size
    cdef list packed                    # by observation: its leaves that have no column, or None

    def __init__(self, EnvTable table, Codec codec, list action_leaves, Py_ssize_t steps,
                 reward_shape):
        Schedule.__init__(self, table, table.rows)
        self.table, self.codec = table, codec
        self.steps, self.infos = steps, bytearray()
        self.action_leaves, self.actions = action_leaves, [None] * len(action_leaves)
        cells = steps * self.envs
        self.starts, self.done = np.zeros(self.envs, np.int8), np.zeros(self.envs, np.int64)
        self.sent = self.done.copy()
        self.rewards = (np.zeros(cells) if reward_shape is None
                        else np.zeros((cells, *reward_shape), np.float32))
        self.terminations, self.truncations, self.lost = [np.zeros(cells, bool) for _ in range(3)]
        self.info_offsets = np.full(cells, -1, np.int64)
        self.packed = [None] * codec.n if codec.packed_paths else None

    def fill(self, first_commands, policy, to_arrays, Pacer pacer, Py_ssize_t batch_size, listener):
        """Runs the rollout to its end.

        `first_commands` have each env repeat its observation, which fills the area's first rows.
        With a `batch_size` of 0, `pacer` chooses the size of each batch. `listener` is None, or is
        called with this object at the start, every second, and at the end, even after an error.
        """
        for row in range(self.envs):
            if self.table.records[self.table.env_at[row]].age == NEVER_RESET:
                raise ResetNeeded(f"env {row} has no episode: call reset() before rollout()")
        self.policy, self.to_arrays = policy, to_arrays
        self.has_small_batches = 0 < batch_size < self.envs
        self.lease = self.table.begin_rollout(self.codec)
        try:
            if listener is not None:
                listener(self)
            self.engine.send(first_commands, list(range(self.envs)))
            self.engine.wait()
            self.run(pacer, batch_size, False, listener)
        finally:
            self.table.end_rollout()
            if listener is not None:
                listener(self)

    cpdef int collect(self) except -1:
        return take_ready(self)

    cpdef int act(self, list envs) except -1:
        set_eager(self, self.has_small_batches or self.pacer.overlaps)
        return serve(self, envs)

    def observations_at(self, cells):
        """Returns copies of the observations in the area's rows `cells`, as a batch."""
        cdef cnp.ndarray rows = np.ascontiguousarray(cells, np.intp)
        return read_observations(self, <Py_ssize_t*>cnp.PyArray_DATA(rows), len(rows))

    def all_observations(self, Codec codec not None):
        """Returns all the observations as one batch, as `codec` reads them. Call it only once."""
        packed = self.packed and [packed_leaves(self, row) for row in range(codec.n)]
        self.lease.hand_out()
        return codec.read_batch(self.lease.area.memory.start, self.lease, packed)

    def infos_at(self, cells, bint thrifty=False):
        """Returns the infos of `cells` as columns and masks, as `merge_infos` does."""
        cdef int64_t[::1] chosen = np.asarray(self.info_offsets)[cells]
        cdef Py_ssize_t row, count = len(chosen)
        cdef cnp.ndarray addresses = np.zeros(count, np.intp)
        cdef cnp.ndarray envs = (cells % self.envs).astype(np.intp)
        cdef const Cell** infos = <const Cell**>cnp.PyArray_DATA(addresses)
        for row in range(count):
            if chosen[row] >= 0:
                infos[row] = <Cell*>(PyByteArray_AS_STRING(self.infos) + chosen[row])
        return merge_infos(infos, count, <Py_ssize_t*>cnp.PyArray_DATA(envs), "info", thrifty)


cdef inline int set_eager(RolloutRun self, bint eager) except -1:
    """Tells the workers whether to hand back each reply at once.

    That costs the workers time, and pays only if the policy is called on partial batches.
    """
    cdef uint32_t* word = self.table.open_reader().block.eager_in_area
    if word[0] != <uint32_t>eager:
        store_release(word, eager)
    return 0


cdef int serve(RolloutRun self, list envs) except -1:
    """Calls the policy on `envs`, and sends them its actions."""
    cdef cnp.npy_intp place, env, count = len(envs)
    cdef int64_t* done = <int64_t*>cnp.PyArray_DATA(self.done)
    cdef cnp.ndarray cells = new_array(INT64, 1, &count), env_ids = new_array(INT64, 1, &count)
    cdef cnp.ndarray steps = new_array(INT64, 1, &count), starts = new_array(BOOL, 1, &count)
    cdef list targets = [None] * count
    for place in range(count):
        env = envs[place]
        (<int64_t*>cnp.PyArray_DATA(cells))[place] = done[env] * self.envs + env
        (<int64_t*>cnp.PyArray_DATA(env_ids))[place] = env
        (<int64_t*>cnp.PyArray_DATA(steps))[place] = done[env]
        cnp.PyArray_BYTES(starts)[place] = self.starts[env]
        targets[place] = (done[env] + 1) * self.envs + env
        self.active -= done[env] + 1 == self.steps
    cdef Rows rows = Rows.__new__(Rows)
    rows.env_ids, rows.steps, rows.starts = env_ids, steps, starts
    observations = read_observations(self, <Py_ssize_t*>cnp.PyArray_DATA(cells), count)
    actions = self.ask(self.policy, observations, rows)
    if not cnp.PyArray_CheckExact(actions):
        actions = self.to_arrays(actions)
    for env in envs:
        (<int64_t*>cnp.PyArray_DATA(self.sent))[env] += 1
    try:
        columns = self.engine.step(actions, envs, targets)
    except ValueError as error:
        self.sent[envs] -= 1
        error.args = (f"the policy got {count} rows, and must return their actions and nothing "
                      f"else. In the {type(actions).__name__} that it returned, {error}",)
        raise
    for place, column in enumerate(columns):
        store_actions(self, place, cells, column)
    return 0


cdef read_observations(RolloutRun self, const Py_ssize_t* rows, Py_ssize_t count):
    packed = self.packed and [packed_leaves(self, rows[place]) for place in range(count)]
    return self.codec.read_rows(self.lease.area.memory.start, rows, count, packed)


cdef packed_leaves(RolloutRun self, Py_ssize_t row):
    """Returns the leaves without a column of the observation in the area's row `row`.

    They are unpacked anew each time, so a policy that edits them does not change the rollout.
    """
    return unpacked(row % self.envs, <Cell*><char*><bytes>self.packed[row], "observation")


cdef int store_actions(RolloutRun self, Py_ssize_t leaf, cnp.ndarray cells, column) except -1:
    """Stores one leaf of a batch of actions in `cells` of that leaf's column.

    The actions keep the dtype that the policy gave. If that dtype changes, the column is widened.
    """
    stored = self.actions[leaf]
    if stored is not None and cnp.PyArray_CheckExact(column) and copy_rows(stored, cells, column):
        return 0
    node = self.action_leaves[leaf]
    if node.dtype is None:
        column = np.fromiter(copy.deepcopy(column), object, len(cells))
    elif not cnp.PyArray_CheckExact(column):
        column = np.array([np.reshape(each, node.shape) for each in column])
    elif cnp.PyArray_NDIM(<cnp.ndarray>column) != 1 + len(node.shape):
        column = column.reshape(len(cells), *node.shape)
    if stored is None:
        stored = np.zeros((len(self.lost), *node.shape), column.dtype)
    elif stored.dtype is not column.dtype:
        stored = stored.astype(np.result_type(stored, column), copy=False)
    stored[cells] = column
    self.actions[leaf] = stored
    return 0


cdef inline bint copy_rows(cnp.ndarray target, cnp.ndarray cells, cnp.ndarray column) noexcept:
    """Copies the rows of `column` into `cells` of `target`. Returns False if the dtypes differ.

    The env table has already made `column` contiguous, and checked its size.
    """
    cdef Py_ssize_t place, count = cnp.PyArray_DIM(cells, 0)
    cdef Py_ssize_t size = cnp.PyArray_NBYTES(column) // count
    if cnp.PyArray_DESCR(target) != cnp.PyArray_DESCR(column):
        return False
    for place in range(count):
        memcpy(cnp.PyArray_BYTES(target) + (<int64_t*>cnp.PyArray_DATA(cells))[place] * size,
               cnp.PyArray_BYTES(column) + place * size, size)
    return True


cdef int take_ready(RolloutRun self) except -1:
    cdef EnvTable table = self.table
    cdef Py_ssize_t row, env
    cdef list ready = self.engine.find("ready")
    cdef ReplyReader reader = table.open_reader()
    for row in ready:
        env = table.env_at[row]
        if table.records[env].state != READY:
            self.engine.take([row])  # the env has failed, and taking its outcome raises the error
        take_reply(self, reader, row, env)
        table.finish(env)
    return 0


cdef int take_reply(RolloutRun self, ReplyReader reader, Py_ssize_t row, Py_ssize_t env) except -1:
    cdef list keep = [] if mailbox_of(reader, row).spilled else None
    cdef Reply reply
    decode(reader, row, keep, &reply)
    cdef Py_ssize_t cell = <Py_ssize_t>reply.mailbox.row - self.envs
    cdef int64_t* done = <int64_t*>cnp.PyArray_DATA(self.done) + row
    if self.packed is not None:
        self.packed[reply.mailbox.row] = reader.keep_packed(row, reply.info)
    if cell >= 0:
        store_numbers(&reply, cell, self.rewards, self.terminations, self.truncations)
        cnp.PyArray_BYTES(self.lost)[cell] = reply.mailbox.kind == LOST
        if self.table.news and (cause := self.table.news.get(row)) is not None:
            store_with_restart(self, cell, reply.info, Restart(cause, reply.mailbox.kind == LOST))
        elif reply.info.size:
            store_info(self, cell, reply.info)
        done[0] += 1
    self.starts[row] = self.table.records[env].age == AT_START
    if done[0] < self.steps:
        self.queue.append(row)
    else:
        self.unfinished -= 1
    return 0


cdef int store_info(RolloutRun self, Py_ssize_t cell, const Cell* info) except -1:
    cdef Py_ssize_t offset = self.infos_size, size = <char*>after(info) - <char*>info
    if offset + size > len(self.infos):
        PyByteArray_Resize(self.infos, 2 * offset + size)
    memcpy(PyByteArray_AS_STRING(self.infos) + offset, info, size)
    self.info_offsets[cell], self.infos_size = offset, offset + size
    return 0


cdef int store_with_restart(RolloutRun self, Py_ssize_t cell, const Cell* info,
                            Restart restart) except -1:
    cdef MessageWriter writer = MessageWriter(pickle.dumps)
    restart.tell(told := unpack(info))
    writer.put(told, "info")
    return store_info(self, cell, <Cell*>writer.start)
