"""What each env has done so far. The caller adds up the replies, so a crash loses nothing."""
import numpy as np

cimport cython
cimport numpy as cnp

cnp.import_array()

cdef object FIELDS = np.dtype(  # those of EnvTotals
    [(name, np.int64) for name in ("steps", "episodes", "resets", "restarts")]
    + [(name, np.float64) for name in ("step_seconds", "reset_seconds")])


@cython.final
cdef class Totals:
    def __init__(self, envs):
        self.array = np.zeros(envs, FIELDS)
        self.envs = <EnvTotals*>cnp.PyArray_DATA(self.array)

    def columns(self):
        """Copies, by name."""
        return {name: self.array[name].copy() for name in FIELDS.names}
