# The pieces of NumPy's C API that the kernels share.
cimport numpy as cnp
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF


cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    object PyArray_NewFromDescr(PyTypeObject* kind, cnp.dtype dtype, int ndim,
                                const cnp.npy_intp* shape, const cnp.npy_intp* strides,
                                void* data, int flags, PyObject* parent)
    object PyArray_Scalar(void* data, cnp.dtype dtype, PyObject* parent)

cdef extern from "numpy/arrayscalars.h":
    ctypedef struct PyInt64ScalarObject:
        cnp.int64_t obval

cdef enum:
    MAX_AXES = 32  # NumPy 1's limit


cdef inline bint is_number(int type_num) noexcept:
    """Whether `type_num` is NumPy's bool or one of its numbers. A foreign dtype may have -1."""
    return 0 <= type_num <= cnp.NPY_CLONGDOUBLE or type_num == cnp.NPY_FLOAT16


cdef inline cnp.ndarray new_array(cnp.dtype dtype, int ndim, const cnp.npy_intp* shape):
    Py_INCREF(dtype)  # NumPy steals this reference
    return <cnp.ndarray>PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, NULL, NULL, 0, NULL)


cdef inline cnp.ndarray new_view(cnp.dtype dtype, int ndim, const cnp.npy_intp* shape,
                                 char* data, owner):
    """A writable array over `data` that keeps `owner` alive."""
    Py_INCREF(dtype)
    cdef cnp.ndarray view = <cnp.ndarray>PyArray_NewFromDescr(
        &PyArray_Type, dtype, ndim, shape, NULL, data, cnp.NPY_ARRAY_CARRAY, NULL)
    cnp.set_array_base(view, owner)
    return view


cdef inline bint is_float(value) noexcept:
    """Whether `value` is a plain array of float32 or float64, with at least one axis."""
    return (cnp.PyArray_CheckExact(value) and cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>value)
            and cnp.NPY_FLOAT <= cnp.PyArray_TYPE(<cnp.ndarray>value) <= cnp.NPY_DOUBLE
            and cnp.PyArray_NDIM(<cnp.ndarray>value) > 0)


cdef inline bint is_like(value, other) noexcept:
    """Whether `value` and `other` are plain arrays of the same shape."""
    return (cnp.PyArray_CheckExact(value) and cnp.PyArray_CheckExact(other)
            and cnp.PyArray_SAMESHAPE(<cnp.ndarray>value, <cnp.ndarray>other))


cdef inline cnp.ndarray as_contiguous(cnp.ndarray array, int type_num):
    """Returns `array` itself if it has type `type_num` and C order, or else a copy that does."""
    if cnp.PyArray_TYPE(array) == type_num and cnp.PyArray_ISCARRAY_RO(array):
        return array
    return cnp.PyArray_FROM_OTF(array, type_num, cnp.NPY_ARRAY_CARRAY_RO | cnp.NPY_ARRAY_FORCECAST)
