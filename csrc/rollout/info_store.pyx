"""Keeps a rollout's infos, by the place of their observation: see columns.pyx."""
from bisect import bisect
from itertools import accumulate

import numpy as np

from shmvec.native.joins import join_infos, join_lists
from shmvec.spaces.tree import map_leaves

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from shmvec.native.infos cimport merge_infos
from shmvec.native.message cimport Cell, after
from shmvec.native.replies cimport unpacked


cdef extern from "Python.h":
    char* PyByteArray_AS_STRING(bytearray array)
    bytearray PyByteArray_FromStringAndSize(const char* contents, Py_ssize_t size)

cnp.import_array()


cdef class InfoStore:
    """The info that came with each observation. It stays packed until somebody reads it."""

    def __init__(self, Py_ssize_t observations, Py_ssize_t envs):
        self.envs, self.offsets = envs, np.zeros(observations, np.int64)
        self.size = sizeof(Cell)  # so that no info has the offset 0
        self.data = bytearray(self.size)

    def merged(self, places, bint thrifty=False):
        """Returns the infos at `places` as columns and masks, as `merge_infos` does."""
        cdef int64_t[::1] chosen = np.asarray(self.offsets)[places]
        cdef Py_ssize_t row, count = len(chosen)
        cdef cnp.ndarray addresses = np.zeros(count, np.intp)
        cdef cnp.ndarray envs = (places % self.envs).astype(np.intp)
        cdef const Cell** infos = <const Cell**>cnp.PyArray_DATA(addresses)
        cdef bytearray data = self.data  # `put` may replace it meanwhile, on another thread
        for row in range(count):
            if chosen[row]:
                infos[row] = <Cell*>(PyByteArray_AS_STRING(data) + chosen[row])
        return merge_infos(infos, count, <Py_ssize_t*>cnp.PyArray_DATA(envs), "info", thrifty)

    def each(self, places):
        """Returns the infos at `places` as an array of dicts."""
        cdef Py_ssize_t place
        return np.fromiter([
            unpacked(place % self.envs, self.get(place), "info") if self.offsets[place] else {}
            for place in places.tolist()], object, len(places))

    cdef int put(self, Py_ssize_t place, const Cell* info) except -1:
        if info == NULL or not info.size:
            return 0
        cdef Py_ssize_t size = <char*>after(info) - <char*>info
        cdef bytearray larger
        if self.size + size > len(self.data):
            larger = PyByteArray_FromStringAndSize(NULL, 2 * self.size + size)
            memcpy(PyByteArray_AS_STRING(larger), PyByteArray_AS_STRING(self.data), self.size)
            self.data = larger
        memcpy(PyByteArray_AS_STRING(self.data) + self.size, info, size)
        self.offsets[place], self.size = self.size, self.size + size
        return 0

    cdef const Cell* get(self, Py_ssize_t place) noexcept:
        if not self.offsets[place]:
            return NULL
        return <Cell*>(PyByteArray_AS_STRING(self.data) + self.offsets[place])


@cython.final
cdef class BatchInfoStore(InfoStore):
    """For batched envs of the given `sizes`. Each info is kept at the place of the first row."""
    cdef list firsts

    def __init__(self, Py_ssize_t observations, list sizes):
        InfoStore.__init__(self, observations, sum(sizes))
        self.firsts = list(accumulate(sizes, initial=0))

    def merged(self, places, bint thrifty=False):
        if self.size == sizeof(Cell):
            return {}
        infos, sizes, rows = batches_at(self, places)
        return map_leaves(lambda column: column[rows], join_infos(infos, sizes, True, thrifty))

    def each(self, places):
        infos, sizes, rows = batches_at(self, places)
        return np.fromiter(join_lists(infos, sizes), object, sum(sizes))[rows]


cdef tuple batches_at(BatchInfoStore self, cnp.ndarray chosen):
    """Returns the infos of the batches that have the `chosen` places, and those batches' sizes.

    The third result is the index that picks the chosen rows once the infos are joined.
    """
    cdef const int64_t[::1] places = chosen.astype(np.int64, copy=False)
    cdef int64_t[::1] rows = np.empty(len(places), np.int64)
    cdef Py_ssize_t row, first, size, index = 0, total = 0, count = len(places)
    cdef list infos = [], sizes = []
    cdef bint in_order = True
    while index < count:
        env = bisect(self.firsts, row := places[index] % self.envs) - 1
        first = places[index] - row + self.firsts[env]
        sizes.append(size := self.firsts[env + 1] - self.firsts[env])
        infos.append(unpacked(env, self.get(first), "info") if self.offsets[first] else {})
        while index < count and first <= places[index] < first + size:
            rows[index] = total + places[index] - first
            in_order &= rows[index] == index
            index += 1
        total += size
    return infos, sizes, slice(count) if in_order else np.asarray(rows)
