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
    def __init__(self, envs):
        self.array = np.zeros(envs, FIELDS)
        self.envs = <EnvTotals*>cnp.PyArray_DATA(self.array)

    def columns(self):
        """Returns {name: array by env} for each of the totals. The arrays are copies."""
        return {name: self.array[name].copy() for name in FIELDS.names}
