"""A faster `numpy.clip` for arrays of floats and for rewards.

Any other value is passed to the function `otherwise`, as are these cases:

- a NaN;
- a tie between 0.0 and -0.0, which NumPy's loops settle in different ways;
- bounds that NumPy 1 and NumPy 2 promote differently.
"""
import numpy as np

cimport numpy as cnp
from cpython.float cimport PyFloat_CheckExact
from cpython.long cimport PyLong_CheckExact
from libc.math cimport INFINITY, fabs, isinf
from libc.stdint cimport int64_t

from shmvec.native.arrays cimport PyArray_Scalar, as_contiguous, is_float, is_like, new_array
from shmvec.native.wrapped cimport action_space_of


cdef extern from "<math.h>":
    double copysign(double, double)
    float copysignf(float, float)

cnp.import_array()

ctypedef fused Real:
    float
    double

cdef cnp.dtype FLOAT32 = np.dtype(np.float32), FLOAT64 = np.dtype(np.float64)
cdef cnp.dtype INT64 = np.dtype(np.int64)
cdef type SINGLE = np.float32, DOUBLE = np.float64, LONG = np.int64
# From NumPy 2 on, a float32 scalar stays a float32 when it is combined with a Python float.
cdef bint SINGLES_STAY = type(np.float32(0) + 0.0) is np.float32


def clip_action(env, otherwise, action):
    """Clips to the bounds that the env's action space has now."""
    space = action_space_of(env)
    clipped = clip_array(action, space.low, space.high)
    return otherwise(action) if clipped is None else clipped


def clip(low, high, otherwise, value):
    """Clips an array or a number. A bound may be None."""
    if cnp.PyArray_CheckExact(value):
        clipped = clip_array(value, low, high)
    else:
        clipped = clip_number(value, low, high)
    return otherwise(value) if clipped is None else clipped


cdef clip_array(value, low, high):
    if not is_float(value):
        return None
    cdef cnp.ndarray values = value, lows, highs
    cdef int real = cnp.PyArray_TYPE(values)
    cdef bint arrays = is_float(low) and is_float(high)
    if arrays and is_like(low, value) and is_like(high, value):
        real = max(real, cnp.PyArray_TYPE(<cnp.ndarray>low), cnp.PyArray_TYPE(<cnp.ndarray>high))
        lows, highs = as_contiguous(low, real), as_contiguous(high, real)
    elif not (is_bound(low, real) and is_bound(high, real)):
        return None
    values = as_contiguous(values, real)
    cdef cnp.ndarray result = new_array(FLOAT32 if real == cnp.NPY_FLOAT else FLOAT64,
                                        cnp.PyArray_NDIM(values), cnp.PyArray_DIMS(values))
    cdef void* source = cnp.PyArray_DATA(values)
    cdef void* target = cnp.PyArray_DATA(result)
    cdef Py_ssize_t size = cnp.PyArray_SIZE(values)
    cdef bint clear
    if arrays and real == cnp.NPY_FLOAT:
        clear = clip_each(<float*>source, <float*>cnp.PyArray_DATA(lows),
                          <float*>cnp.PyArray_DATA(highs), size, <float*>target)
    elif arrays:
        clear = clip_each(<double*>source, <double*>cnp.PyArray_DATA(lows),
                          <double*>cnp.PyArray_DATA(highs), size, <double*>target)
    elif real == cnp.NPY_FLOAT:
        clear = clip_all(<float*>source, <float>lower(low), <float>upper(high), size,
                         <float*>target)
    else:
        clear = clip_all(<double*>source, lower(low), upper(high), size, <double*>target)
    return result if clear else None


cdef clip_number(value, low, high):
    cdef bint single = type(value) is SINGLE and SINGLES_STAY
    cdef int real = cnp.NPY_FLOAT if single else cnp.NPY_DOUBLE
    if not (is_bound(low, real) and is_bound(high, real)):
        return None
    cdef bint whole = PyLong_CheckExact(value) or type(value) is LONG
    if whole:
        if not (-2 ** 53 < value < 2 ** 53 and type(low) is not SINGLE is not type(high)):
            return None
    elif not (single or PyFloat_CheckExact(value) or type(value) is DOUBLE):
        return None
    cdef int unclear = 0
    cdef float narrow
    if single:
        narrow = clip_one(<float>value, <float>lower(low), <float>upper(high), &unclear)
        return None if unclear else PyArray_Scalar(&narrow, FLOAT32, NULL)
    cdef double number = clip_one(<double>value, lower(low), upper(high), &unclear)
    cdef int64_t integer
    if whole and not isinstance(low, float) and not isinstance(high, float):
        integer = <int64_t>number
        return PyArray_Scalar(&integer, INT64, NULL)
    return None if unclear else PyArray_Scalar(&number, FLOAT64, NULL)


cdef bint is_bound(bound, int real) except -1:
    """Whether `bound` is None, or a number that keeps the result's type `real` in any NumPy."""
    if PyFloat_CheckExact(bound):
        return (real == cnp.NPY_DOUBLE or isinf(<double>bound) or <double>bound == 0
                or 1e-30 < fabs(<double>bound) < 1e30)
    if PyLong_CheckExact(bound):
        return abs(bound) < (2 ** 53 if real == cnp.NPY_DOUBLE else 2 ** 15)
    return (bound is None or type(bound) is SINGLE
            or (type(bound) is DOUBLE and real == cnp.NPY_DOUBLE))


cdef inline double lower(bound) except? -1:
    return -INFINITY if bound is None else <double>bound


cdef inline double upper(bound) except? -1:
    return INFINITY if bound is None else <double>bound


cdef inline Real clip_one(Real value, Real low, Real high, int* unclear) noexcept:
    cdef Real raised = low if value < low else value
    unclear[0] |= is_unclear(value, low) | is_unclear(raised, high)
    return high if raised > high else raised


cdef inline int is_unclear(Real value, Real bound) noexcept:
    cdef bint opposed
    if Real is float:
        opposed = copysignf(1, value) != copysignf(1, bound)
    else:
        opposed = copysign(1, value) != copysign(1, bound)
    return (value != value) | (bound != bound) | ((value == bound) & opposed)


cdef inline bint clip_each(Real* values, Real* lows, Real* highs, Py_ssize_t size,
                           Real* clipped) noexcept:
    cdef int unclear = 0
    cdef Py_ssize_t i
    for i in range(size):
        clipped[i] = clip_one(values[i], lows[i], highs[i], &unclear)
    return not unclear


cdef inline bint clip_all(Real* values, Real low, Real high, Py_ssize_t size,
                          Real* clipped) noexcept:
    cdef int unclear = 0
    cdef Py_ssize_t i
    for i in range(size):
        clipped[i] = clip_one(values[i], low, high, &unclear)
    return not unclear
