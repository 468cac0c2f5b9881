"""Where a rollout's entries are stored while it runs.

Step t of env e is *cell* `t * envs + e` of each column. The observation on which its action was
chosen has the cell's number, and the one that the step returned is `envs` places further on.

Every column starts as zeros, whose pages cost nothing until they are written.
"""
import copy
import pickle

import numpy as np

from shmvec.native.info_store import BatchInfoStore
from shmvec.system.segment import zero_array

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy, memset

from shmvec.native.codec cimport Codec
from shmvec.native.control_block cimport IN_AREA, LOST, STEP, is_transition
from shmvec.native.env_table cimport EnvTable
from shmvec.native.info_store cimport InfoStore
from shmvec.native.memory cimport Memory
from shmvec.native.message cimport Cell, MessageWriter, after, copy_of, unpack
from shmvec.native.records cimport AT_START, READY, size_of
from shmvec.native.replies cimport (Reply, ReplyReader, Restart, decode, mailbox_of, store_numbers,
                                    unpacked)
from shmvec.native.spans cimport START, TRANSITION, store_mark

cnp.import_array()


@cython.final
cdef class Columns:
    """Room for the entries of `envs` envs.

    `codec` is for all their observations, and so decides the number of steps. The observations lie
    in `memory`, which may be given later. `action_leaves` has the layout's node for each leaf.
    If the envs are batched, `sizes` has their sizes, and `envs` counts all their rows.
    """

    def __init__(self, Py_ssize_t envs, Codec codec not None, Memory memory, list action_leaves,
                 reward_shape, list sizes):
        cells = codec.n - envs
        self.envs, self.steps, self.codec, self.memory = envs, cells // envs, codec, memory
        self.done, self.sent = np.zeros(envs, np.int64), np.zeros(envs, np.int64)
        self.packed = {} if codec.packed_paths else None
        self.infos = InfoStore(codec.n, envs) if sizes is None else BatchInfoStore(codec.n, sizes)
        self.starts = np.zeros(codec.n, bool)
        self.action_leaves, self.actions = action_leaves, [None] * len(action_leaves)
        self.extras, self.given, self.is_padded = {}, {}, memory is not None
        self.rewards = (np.zeros(cells) if reward_shape is None
                        else np.zeros((cells, *reward_shape), np.float32))
        self.terminations, self.truncations, self.lost, self.valid = [
            np.zeros(cells, bool) for _ in range(4)]

    # Reading.

    def observations_at(self, places):
        """Returns copies of the observations at `places`, as a batch."""
        cdef cnp.ndarray chosen = np.ascontiguousarray(places, np.intp)
        return self.read_observations(<Py_ssize_t*>cnp.PyArray_DATA(chosen), len(chosen))

    def all_observations(self, Codec codec not None, owner):
        """Returns all observations as one batch, as `codec` reads them. `owner` is its base."""
        cdef cnp.ndarray present = np.zeros((self.steps + 1, self.envs), bool)
        present[:self.done.max() + 1] = np.arange(self.done.max() + 1)[:, None] <= self.done
        cdef list packed = None if self.packed is None else [None] * codec.n
        for place in self.packed or ():
            packed[place] = packed_leaves(self, place)
        return codec.read_batch(self.memory.start, owner, packed, cnp.PyArray_BYTES(present))

    cdef read_observations(self, const Py_ssize_t* places, Py_ssize_t count):
        packed = self.packed and [packed_leaves(self, places[row]) for row in range(count)]
        return self.codec.read_rows(self.memory.start, places, count, packed)

    # Storing what the policy gives.

    cdef int store_actions(self, cnp.ndarray cells, list leaves) except -1:
        cdef Py_ssize_t leaf
        for leaf, values in enumerate(leaves):
            node = self.action_leaves[leaf]
            if not copy_rows(self.actions[leaf], cells, values):
                if node.dtype is None:
                    values = np.fromiter(copy.deepcopy(values), object, len(cells))
                elif not cnp.PyArray_CheckExact(values):
                    values = np.array([np.reshape(each, node.shape) for each in values])
                values, self.given[leaf] = values.reshape(len(cells), *node.shape), values.dtype
                self.actions[leaf] = widened(self, self.actions[leaf], cells, values)
        return 0

    def store_extras(self, to_arrays, cnp.ndarray cells not None, dict arrays not None):
        """Stores what `Rows.keep` has been given. `to_arrays` turns a tensor into an array."""
        for name, given in arrays.items():
            values = given if cnp.PyArray_CheckExact(given) else np.asarray(to_arrays(given))
            column = self.extras.get(name)
            if values.shape[:1] != (len(cells),):
                raise ValueError(
                    f"rows.keep(): {name} has the shape {values.shape}, but its first axis must be "
                    f"the {len(cells)} rows. Give each array of a tuple or dict a name of its own")
            if column is not None and values.shape[1:] != column.shape[1:]:
                raise ValueError(f"rows.keep(): {name} has the shape {values.shape[1:]} for each "
                                 f"row, where it had {column.shape[1:]}")
            self.given[name] = values.dtype
            if not copy_rows(column, cells, values):
                self.extras[name] = widened(self, column, cells, values)

    # Storing what the envs give.

    cpdef int take_reply(self, EnvTable table, Py_ssize_t row) except -1:
        """Takes the row's outcome: its next entry, or its first observation. Raises its error."""
        cdef Py_ssize_t env = table.env_at[row]
        cdef ReplyReader reader = table.open_reader()
        if table.records[env].state != READY:
            table.take([row])
        cdef list keep = [] if mailbox_of(reader, row).spilled else None
        cdef Reply reply
        decode(reader, row, keep, &reply)
        cdef int64_t* done = <int64_t*>cnp.PyArray_DATA(self.done) + table.firsts[row]
        cdef bint is_entry = reply.mailbox.op == STEP, is_lost = reply.mailbox.kind == LOST
        cdef Py_ssize_t cell = done[0] * self.envs + table.firsts[row]
        cdef Py_ssize_t place = cell + is_entry * self.envs
        if table.news and (cause := table.news.get(row)) is not None:
            put_with_restart(self.infos, place, reply.info, Restart(cause, is_lost))
        else:
            self.infos.put(place, reply.info)
        if reply.mailbox.slot != IN_AREA:
            self.codec.copy_rows(
                self.memory.start, place, reader.codec, reader.ring.address(reply.mailbox.slot),
                reply.mailbox.row, size_of(table, row))
        if table.sizes is not None:
            store_span(self, reader, row, &reply, cell, place)
            return table.finish(env)
        if self.packed is not None:
            self.packed[place] = reader.keep_packed(row, reply.info)
        cnp.PyArray_BYTES(self.starts)[place] = table.records[env].age == AT_START
        if is_entry:
            store_numbers(&reply, cell, self.rewards, self.terminations, self.truncations)
            cnp.PyArray_BYTES(self.lost)[cell] = is_lost
            cnp.PyArray_BYTES(self.valid)[cell] = is_transition(reply.mailbox)
            done[0] += 1
        return table.finish(env)

    # Carrying steps from one rollout to the next.

    cdef int continue_from(self, Columns source, cnp.ndarray steps) except -1:
        """Starts each env at its step `steps[env]` of `source`, with the action if it has one."""
        cells = steps * self.envs + np.arange(self.envs)
        for row in range(self.envs):
            copy_observation(self, row, source, cells[row])
        if len(rows := np.flatnonzero(source.sent > steps)):
            self.sent[rows] = 1
            for leaf, column in enumerate(source.actions):
                values = as_given(column[cells[rows]], source.given.get(leaf))
                self.actions[leaf] = widened(self, None, rows, values)
            for name, column in source.extras.items():
                values = as_given(column[cells[rows]], source.given.get(name))
                # A name that the policy has stopped giving must not be handed on for ever.
                if name in source.given or np.count_nonzero(values):
                    self.extras[name], self.given[name] = widened(self, None, rows, values), None
        return 0

    cdef int copy_first_results(self, Columns source, Py_ssize_t first, Py_ssize_t stop) except -1:
        cdef Py_ssize_t place
        for place in range(self.envs + first, self.envs + stop):
            copy_observation(self, place, source, place)
        for name in ("rewards", "terminations", "truncations", "lost", "valid", "done"):
            getattr(self, name)[first:stop] = getattr(source, name)[first:stop]
        return 0


cdef int store_span(Columns self, ReplyReader reader, Py_ssize_t row, const Reply* reply,
                    Py_ssize_t cell, Py_ssize_t place) except -1:
    """The rest of `take_reply` for a batched env, whose first row has `cell` and `place`."""
    cdef Py_ssize_t index, count = size_of(reader.table, row)
    cdef int64_t* done = <int64_t*>cnp.PyArray_DATA(self.done) + reader.table.firsts[row]
    cdef const uint8_t* marks = reader.read_marks(row, reply)
    cdef const Cell* leaves
    if self.packed is not None:
        reader.keep_packed(row, reply.info)
        leaves = after(reply.info) + 1
        for index in range(count):
            self.packed[place + index], leaves = copy_of(leaves), after(leaves)
    store_mark(marks, count, START, cnp.PyArray_BYTES(self.starts) + place)
    if reply.mailbox.op == STEP:
        reader.store_span(row, reply, cell, self.rewards, self.terminations, self.truncations)
        memset(cnp.PyArray_BYTES(self.lost) + cell, reply.mailbox.kind == LOST, count)
        store_mark(marks, count, TRANSITION, cnp.PyArray_BYTES(self.valid) + cell)
        for index in range(count):
            done[index] += 1
    return 0


cdef int copy_observation(Columns self, Py_ssize_t place, Columns source,
                          Py_ssize_t origin) except -1:
    self.codec.copy_rows(self.memory.start, place, source.codec, source.memory.start, origin, 1)
    if self.packed is not None:
        self.packed[place] = source.packed[origin]
    cnp.PyArray_BYTES(self.starts)[place] = cnp.PyArray_BYTES(source.starts)[origin]
    return self.infos.put(place, source.infos.get(origin))


cdef packed_leaves(Columns self, Py_ssize_t place):
    """Unpacks them anew each time, so a policy that edits them does not change the rollout."""
    return unpacked(place % self.envs, <Cell*><char*><bytes>self.packed[place], "observation")


cdef int put_with_restart(InfoStore infos, Py_ssize_t place, const Cell* info,
                          Restart restart) except -1:
    cdef MessageWriter writer = MessageWriter(pickle.dumps)
    restart.tell(told := unpack(info))
    writer.put(told, "info")
    return infos.put(place, <Cell*>writer.start)


cdef widened(Columns self, column, cells, values):
    """Stores `values` in `cells` of the column, which it returns, and makes if it is None.

    A column keeps the dtype that the policy gave. If that dtype changes, it gets one for both.
    """
    dtype = values.dtype if column is None else np.result_type(column, values)
    if column is None or column.dtype != dtype:
        old, shape = column, (len(self.valid), *values.shape[1:])
        column = (zero_array if self.is_padded else np.zeros)(shape, dtype)
        if old is not None:
            used = np.flatnonzero(np.arange(self.steps)[:, None] <= self.done)
            column[used] = old[used]
    column[cells] = values
    return column


cdef as_given(values, dtype):
    """Returns the values in the `dtype` that the policy gave last, unless that would change any."""
    if dtype is None or dtype.kind not in "biuf" or values.dtype.kind not in "biuf":
        return values
    with np.errstate(all="ignore"):
        narrow = values.astype(dtype, copy=False)
    return narrow if np.array_equal(narrow, values) else values


cdef bint copy_rows(column, cnp.ndarray cells, values) noexcept:
    """The quick way of `widened`, for a plain array of the right size. False if it cannot serve."""
    if column is None or not cnp.PyArray_CheckExact(values):
        return False
    cdef cnp.ndarray target = <cnp.ndarray>column, source = <cnp.ndarray>values
    cdef Py_ssize_t row, count = cnp.PyArray_DIM(cells, 0)
    cdef Py_ssize_t size = cnp.PyArray_NBYTES(source) // count
    if not (cnp.PyArray_DESCR(target) == cnp.PyArray_DESCR(source)
            and cnp.PyArray_ISNUMBER(source) and cnp.PyArray_IS_C_CONTIGUOUS(source)):
        return False
    for row in range(count):
        memcpy(cnp.PyArray_BYTES(target) + (<int64_t*>cnp.PyArray_DATA(cells))[row] * size,
               cnp.PyArray_BYTES(source) + row * size, size)
    return True
