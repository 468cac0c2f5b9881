"""Turns whatever an env returns for a leaf into an array of the leaf's dtype and shape.

A float may be rounded to the leaf's precision. Any other conversion that would change a value is
refused.
"""
import numbers
import reprlib

import numpy as np

cimport cython
cimport numpy as cnp
from libc.math cimport floorl
from libc.stdint cimport INT64_MAX, int64_t, uint64_t

from shmvec.native.arrays cimport MAX_AXES, is_number
from shmvec.native.memory cimport Memory
from shmvec.native.copies cimport copy_array

cnp.import_array()

cdef object NUMPY_TRUE = np.True_, NUMPY_FALSE = np.False_
cdef tuple REAL_SCALARS = (float, np.floating, int, np.integer)


@cython.final
cdef class Leaf:
    """The dtype and shape of one leaf of a space. `path` names the leaf in errors."""

    def __init__(self, str path, dtype, tuple shape):
        if len(shape) >= MAX_AXES:
            raise ValueError(f"{path} has {len(shape)} axes; the limit is {MAX_AXES - 1}")
        self.path = path
        self.dtype = np.dtype(dtype)
        self.type_num = self.dtype.type_num
        if not (self.dtype.isnative and is_number(self.type_num)):
            self.type_num = cnp.NPY_NOTYPE
        self.ndim = len(shape)
        self.nbytes = self.dtype.itemsize
        for axis in range(self.ndim):
            self.shape[axis] = shape[axis]
            self.nbytes *= self.shape[axis]

    cdef bint fits_loosely(self, int ndim, const cnp.npy_intp* shape) noexcept:
        """Whether `shape` is this leaf's once the axes of length 1 are left out of both."""
        cdef int ours = 0, theirs = 0
        while True:
            while ours < self.ndim and self.shape[ours] == 1:
                ours += 1
            while theirs < ndim and shape[theirs] == 1:
                theirs += 1
            if ours == self.ndim or theirs == ndim:
                return ours == self.ndim and theirs == ndim
            if self.shape[ours] != shape[theirs]:
                return False
            ours += 1
            theirs += 1

    cdef tuple shape_tuple(self):
        return tuple([self.shape[axis] for axis in range(self.ndim)])

    cdef double as_number(self, value) except? -1:
        """Returns `value` as a C double. The leaf must be a single float64, such as a reward."""
        return value if isinstance(value, REAL_SCALARS) else self.conform(value).item()

    cdef bint as_flag(self, value) except -1:
        if value is False or value is NUMPY_FALSE:
            return False
        return value is True or value is NUMPY_TRUE or self.conform(value).item() != 0

    cpdef cnp.ndarray conform(self, value):
        """Returns `value` as an array that `fits`, or raises a ValueError that names the leaf."""
        cdef cnp.ndarray array
        if is_masked(value, MAX_AXES):
            raise ValueError(f"{self.path} is masked in part or whole; fill it with numbers")
        try:
            array = np.asarray(value)
        except Exception as error:
            raise ValueError(f"{self.path} cannot be read as an array: {error}") from error
        cdef char kind = array.descr.kind
        cdef bint whole = self.dtype.kind in b"biu"
        if kind == b"O" or (whole and kind == b"f" and isinstance(value, (list, tuple))):
            # In a list that mixes integers with floats, NumPy has rounded the large integers. So
            # the items are read again, one by one.
            array = from_objects(self, np.asarray(value, dtype=object), whole)
        elif not is_number(cnp.PyArray_TYPE(array)) and array.descr != self.dtype:
            array = from_foreign(self, array, value)
        elif kind not in b"biuf" and kind != self.dtype.kind:
            raise not_a_number(self, value)
        if not self.fits_loosely(cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array)):
            raise ValueError(
                f"{self.path} has shape {(<object>array).shape}, expected {self.shape_tuple()}")
        if not cnp.PyArray_EquivTypes(array.descr, self.dtype):
            if whole:
                check_whole(self, array)
            array = array.astype(self.dtype, order="C")
        return array if self.fits(array) else array.reshape(self.shape_tuple())

    def prepare_write(self, column, index, value):
        """Checks `value` for row `index` of the buffer `column`. Returns a callable to write it."""
        cdef PendingWrite write = PendingWrite.__new__(PendingWrite)
        write.memory = Memory.borrow(column)
        if index < 0 or self.nbytes and index >= write.memory.size // self.nbytes:
            rows = write.memory.size // max(self.nbytes, 1)
            raise IndexError(f"index {index} is out of range for {rows} rows")
        write.target = write.memory.start + <Py_ssize_t>index * self.nbytes
        write.array = value if self.fits(value) else self.conform(value)
        return write


@cython.final
@cython.internal
cdef class PendingWrite:
    cdef Memory memory
    cdef char* target
    cdef cnp.ndarray array

    def __call__(self):
        copy_array(self.target, self.array, False)


cdef bint is_masked(value, int depth) except -1:
    """Whether any element of `value` is masked, looking `depth` levels into lists and tuples.

    `np.asarray` would silently take what lies under a mask, which for `np.ma.masked` is 0.
    """
    if isinstance(value, cnp.ndarray):
        return not cnp.PyArray_CheckExact(value) and np.ma.is_masked(value)
    if depth and isinstance(value, (list, tuple)):
        for item in value:
            if not isinstance(item, (float, int)) and is_masked(item, depth - 1):
                return True
    return False


cdef cnp.ndarray from_foreign(Leaf leaf, cnp.ndarray array, value):
    """Casts a dtype from outside NumPy, such as bfloat16, to float64. Raises if that is unsafe."""
    if array.descr.kind in b"SUMm" or not np.can_cast(array.descr, np.float64):
        raise not_a_number(leaf, value)
    return array.astype(np.float64)


cdef not_a_number(Leaf leaf, value):
    return ValueError(f"{leaf.path} is {reprlib.repr(value)}, expected {leaf.dtype} numbers")


cdef out_of_range(Leaf leaf, number):
    return ValueError(f"{leaf.path} holds {number}, which {leaf.dtype} cannot represent")


cdef (int64_t, uint64_t) whole_range(cnp.dtype dtype) noexcept:
    cdef uint64_t all_bits = ~(<uint64_t>0) >> (64 - 8 * dtype.itemsize)
    if dtype.kind == b"i":
        return -<int64_t>(all_bits >> 1) - 1, all_bits >> 1
    return 0, (1 if dtype.kind == b"b" else all_bits)


cdef int check_whole(Leaf leaf, cnp.ndarray array) except -1:
    """Refuses any number that a cast to the leaf's integer type would wrap or truncate."""
    cdef char kind = array.descr.kind
    cdef int widest = (cnp.NPY_LONGDOUBLE if kind == b"f" else
                       cnp.NPY_INT64 if kind == b"i" else cnp.NPY_UINT64)
    cdef cnp.ndarray wide = cnp.PyArray_FROM_OTF(array, widest, cnp.NPY_ARRAY_CARRAY_RO)
    cdef void* data = cnp.PyArray_DATA(wide)
    cdef int64_t low, integer
    cdef uint64_t high
    cdef cnp.npy_longdouble real
    cdef Py_ssize_t i
    cdef bint good
    low, high = whole_range(leaf.dtype)
    for i in range(cnp.PyArray_SIZE(wide)):
        if kind == b"f":
            real = (<cnp.npy_longdouble*>data)[i]
            good = low <= real < <cnp.npy_longdouble>high + 1 and real == floorl(real)
        elif kind == b"i":
            integer = (<int64_t*>data)[i]
            good = low <= integer <= <int64_t>min(high, <uint64_t>INT64_MAX)
        else:
            good = (<uint64_t*>data)[i] <= high
        if not good:
            raise out_of_range(leaf, array.flat[i])
    return 0


cdef cnp.ndarray from_objects(Leaf leaf, cnp.ndarray objects, bint whole):
    cdef object low = 0, high = 0
    if whole:
        low, high = whole_range(leaf.dtype)
    values = []
    for item in objects.flat:
        if isinstance(item, (np.ndarray, np.generic)) and item.size == 1 and not is_masked(item, 0):
            item = item.item()
        if not isinstance(item, numbers.Number) or isinstance(item, complex):
            raise not_a_number(leaf, item)
        if whole and not (low <= item <= high and item == int(item)):
            raise out_of_range(leaf, item)
        try:
            values.append(int(item) if whole else float(item))
        except OverflowError:
            raise out_of_range(leaf, f"a number of {int(item).bit_length()} bits") from None
    return np.array(values, leaf.dtype).reshape((<object>objects).shape)
