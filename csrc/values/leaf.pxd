cimport numpy as cnp

from shmvec.native.arrays cimport MAX_AXES


cdef class Leaf:
    cdef readonly str path
    cdef cnp.dtype dtype
    cdef int type_num  # NPY_NOTYPE, which no array has, for a dtype without a shortcut
    cdef int ndim
    cdef cnp.npy_intp shape[MAX_AXES]
    cdef Py_ssize_t nbytes

    cdef bint fits(self, value) noexcept
    cdef bint fits_loosely(self, int ndim, const cnp.npy_intp* shape) noexcept
    cdef tuple shape_tuple(self)
    cdef double as_number(self, value) except? -1
    cdef bint as_flag(self, value) except -1
    cpdef cnp.ndarray conform(self, value)
