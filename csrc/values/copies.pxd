# Copies that have been checked but not yet made. A write stages every leaf before it commits any,
# so a bad value leaves the memory as it was.
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memmove

from shmvec.native.arrays cimport new_view


cdef struct Copy:
    char* target
    PyObject* array  # an owned reference, or NULL to store `integer`
    int64_t integer

cdef struct Stage:
    Copy* copies
    Py_ssize_t count
    Py_ssize_t capacity
    Copy first[32]  # most spaces need no allocation


cdef inline void open_stage(Stage* stage) noexcept:
    stage.copies = stage.first
    stage.count = 0
    stage.capacity = 32


cdef inline Copy* next_copy(Stage* stage, char* target) except NULL:
    cdef Copy* grown
    if stage.count == stage.capacity:
        grown = <Copy*>PyMem_Malloc(2 * stage.capacity * sizeof(Copy))
        if grown == NULL:
            raise MemoryError()
        memcpy(grown, stage.copies, stage.count * sizeof(Copy))
        if stage.copies != stage.first:
            PyMem_Free(stage.copies)
        stage.copies = grown
        stage.capacity *= 2
    cdef Copy* copy = stage.copies + stage.count
    stage.count += 1
    copy.target = target
    copy.array = NULL
    return copy


cdef inline int stage_array(Stage* stage, char* target, array) except -1:
    next_copy(stage, target).array = <PyObject*>array
    Py_INCREF(array)
    return 0


cdef inline int stage_integer(Stage* stage, char* target, int64_t integer) except -1:
    next_copy(stage, target).integer = integer
    return 0


cdef extern from "copy.h":
    void stream_bytes(char* target, const char* source, size_t size)


cdef inline int copy_array(char* target, cnp.ndarray array, bint stream) except -1:
    """Stores `array` in C order. With `stream`, a large one bypasses the caches."""
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array)
    cdef int axis, ndim = cnp.PyArray_NDIM(array)
    if not cnp.PyArray_IS_C_CONTIGUOUS(array):
        return cnp.PyArray_CopyInto(
            new_view(array.descr, ndim, cnp.PyArray_DIMS(array), target, None), array)
    for axis in range(ndim):
        size *= cnp.PyArray_DIM(array, axis)
    if stream and size >= 16384:
        stream_bytes(target, cnp.PyArray_BYTES(array), size)
    else:
        memmove(target, cnp.PyArray_BYTES(array), size)
    return 0


cdef inline int commit_stage(Stage* stage, bint stream) except -1:
    cdef Py_ssize_t i
    for i in range(stage.count):
        if stage.copies[i].array == NULL:
            memcpy(stage.copies[i].target, &stage.copies[i].integer, sizeof(int64_t))
        else:
            copy_array(stage.copies[i].target, <cnp.ndarray>stage.copies[i].array, stream)
    return 0


cdef inline void close_stage(Stage* stage) noexcept:
    cdef Py_ssize_t i
    for i in range(stage.count):
        Py_XDECREF(stage.copies[i].array)
    if stage.copies != stage.first:
        PyMem_Free(stage.copies)
