# cython: binding=False, embedsignature=True, embedsignature.format=clinic
# Without binding, a call to write() costs less. `inspect` reads signatures in the clinic format.
"""The compiled methods of shmvec.SharedBuffer."""
import numpy as np

cimport numpy as cnp
from cpython.number cimport PyNumber_AsSsize_t

from shmvec.native.codec cimport Codec
from shmvec.native.gather cimport gather_into
from shmvec.native.memory cimport Memory

cnp.import_array()


cdef class Buffer:
    # Each method holds its own reference to the memory: converting a value can run Python code,
    # during which another thread may close the buffer.

    def __init__(self, Codec codec not None, Memory memory not None):
        if memory.size < codec.nbytes:
            raise ValueError(f"the memory has {memory.size} bytes, but {codec.nbytes} are needed")
        self.codec = codec
        self.memory = memory

    cdef Memory open_memory(self):
        if self.memory is None:
            raise ValueError("the SharedBuffer is closed")
        return self.memory

    cdef Py_ssize_t checked(self, Py_ssize_t index) except -1:
        if not 0 <= index < self.codec.n:
            raise IndexError(f"index {index} is out of range for {self.codec.n} rows")
        return index

    cdef list checked_all(self, indices):
        rows = []
        for index in indices:
            if isinstance(index, (bool, np.bool_)):
                raise TypeError("indices must be row numbers; for a mask, use np.flatnonzero")
            rows.append(self.checked(PyNumber_AsSsize_t(index, IndexError)))
        return rows

    cdef int write_row(self, Py_ssize_t index, value) except -1:
        cdef Memory memory = self.open_memory()
        return self.codec.write_row(memory.start, self.checked(index), value, None)

    def write(self, index, value):
        """Stores one `value` of the space in row `index`.

        Raises ValueError if it does not fit, or IndexError. Nothing is written then.
        """
        self.write_row(PyNumber_AsSsize_t(index, IndexError), value)

    def write_batch(self, values, indices=None):
        """Stores the batch `values` in the rows `indices`, or in all. Errors are as in `write`.

        `values` may be views of this buffer.
        """
        cdef Memory memory = self.open_memory()
        rows = list(range(self.codec.n)) if indices is None else self.checked_all(indices)
        self.codec.write_rows(memory.start, rows, values)

    def read(self):
        """Returns the batch as nested views, which show later writes and stay valid after close().

        Text and OneOf are no views: they are decoded at the call.
        """
        cdef Memory memory = self.open_memory()
        return self.codec.read_batch(memory.start, memory, None)

    def read_row(self, index):
        """Returns a copy of the value in row `index`."""
        cdef Memory memory = self.open_memory()
        cdef Py_ssize_t row = self.checked(PyNumber_AsSsize_t(index, IndexError))
        return self.codec.read_row(memory.start, row, None)

    def gather(self, indices, out=None):
        """Returns a copy of the rows `indices`, in that order, as a batch.

        `out` is a batch to fill and return. It has the space's structure, and for each leaf an
        array or a tensor on the CPU, pinned or not, with a row for each index. Another memory order
        or a wider dtype costs a second copy. Text, OneOf and registered spaces have no `out`. If
        `out` does not fit, nothing is written, and `gather` raises ValueError or TypeError.
        """
        cdef Memory memory = self.open_memory()
        cdef cnp.ndarray rows = np.array(self.checked_all(indices), np.intp)
        cdef Py_ssize_t* first = <Py_ssize_t*>cnp.PyArray_DATA(rows)
        if out is None:
            return self.codec.read_rows(memory.start, first, len(rows), None)
        gather_into(self.codec, memory.start, first, len(rows), out)
        return out

    def close(self):
        """Lets go of the memory. Views stay valid, and the last of them frees it."""
        self.memory = None
