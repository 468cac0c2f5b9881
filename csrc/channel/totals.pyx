"""Counts each env's steps, episodes, resets and restarts, and the time that its calls took.

The caller adds these up from the replies, so a worker's crash does not lose the totals.
"""
import numpy as np

cimport cython
cimport numpy as cnp

cnp.import_array()

cdef object FIELDS = np.dtype(  # must match the struct EnvTotals
    [(name, np.int64) for name in ("steps", "episodes", "resets", "restarts")]
    + [(name, np.float64) for name in ("step_seconds", "reset_seconds")])


@cython.final
cdef class Totals:
    def __init__(self, envs, rows):
        self.array = np.zeros((envs // rows, rows), FIELDS)
        self.envs = <EnvTotals*>cnp.PyArray_DATA(self.array)

    def columns(self):
        """Returns {name: array by row} for each of the totals. A row's two envs are added up."""
        return {name: self.array[name].sum(0) for name in FIELDS.names}
