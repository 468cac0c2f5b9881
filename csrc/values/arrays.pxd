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
    """Dtypes from outside NumPy may have the number -1."""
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
