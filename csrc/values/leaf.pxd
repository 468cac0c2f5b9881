cimport cython
cimport numpy as cnp

from shmvec.native.arrays cimport MAX_AXES


cdef class Leaf:
    cdef readonly str path
    cdef cnp.dtype dtype
    # For a dtype that is not a number in native byte order, this is NPY_NOTYPE. No array has that
    # type, so `fits` is then always False, and every value goes through `conform`.
    cdef int type_num
    cdef int ndim
    cdef cnp.npy_intp shape[MAX_AXES]
    cdef Py_ssize_t nbytes

    @cython.final
    cdef inline bint fits(self, value) noexcept:
        """Whether `value` is an array of exactly this dtype and shape, with any strides."""
        if not cnp.PyArray_CheckExact(value):
            return False
        cdef cnp.ndarray array = <cnp.ndarray>value
        cdef int axis
        if cnp.PyArray_TYPE(array) != self.type_num or cnp.PyArray_NDIM(array) != self.ndim:
            return False
        for axis in range(self.ndim):
            if cnp.PyArray_DIM(array, axis) != self.shape[axis]:
                return False
        return cnp.PyArray_ISNOTSWAPPED(array)

    cdef bint fits_loosely(self, int ndim, const cnp.npy_intp* shape) noexcept
    cdef tuple shape_tuple(self)
    cdef double as_number(self, value) except? -1
    cdef bint as_flag(self, value) except -1
    cpdef cnp.ndarray conform(self, value)
