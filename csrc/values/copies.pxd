# Copies that have been checked but not yet made. A write plans every leaf before it commits any,
# so a bad value leaves the memory as it was.
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy, memmove

from shmvec.native.arrays cimport new_view


cdef struct Copy:
    char* target
    PyObject* array  # an owned reference, or NULL to store `integer`
    int64_t integer

cdef struct PendingCopies:
    Copy* items
    Py_ssize_t count
    Py_ssize_t capacity
    Copy first[32]  # `items` starts here, so most spaces need no allocation


cdef inline void open_copies(PendingCopies* copies) noexcept:
    copies.items = copies.first
    copies.count = 0
    copies.capacity = 32


cdef inline Copy* next_copy(PendingCopies* copies, char* target) except NULL:
    cdef Copy* grown
    if copies.count == copies.capacity:
        grown = <Copy*>PyMem_Malloc(2 * copies.capacity * sizeof(Copy))
        if grown == NULL:
            raise MemoryError()
        memcpy(grown, copies.items, copies.count * sizeof(Copy))
        if copies.items != copies.first:
            PyMem_Free(copies.items)
        copies.items = grown
        copies.capacity *= 2
    cdef Copy* copy = copies.items + copies.count
    copies.count += 1
    copy.target = target
    copy.array = NULL
    return copy


cdef inline int plan_array(PendingCopies* copies, char* target, array) except -1:
    next_copy(copies, target).array = <PyObject*>array
    Py_INCREF(array)
    return 0


cdef inline int plan_integer(PendingCopies* copies, char* target, int64_t integer) except -1:
    next_copy(copies, target).integer = integer
    return 0


cdef inline int detach_array(Copy* copy) except -1:
    """Makes a planned copy independent of later changes to its source."""
    detached = (<cnp.ndarray>copy.array).copy()
    Py_INCREF(detached)
    Py_XDECREF(copy.array)
    copy.array = <PyObject*>detached
    return 0


cdef extern from "copy.h":
    void stream_bytes(char* target, const char* source, size_t size)
    void transpose_words(uint32_t* target, const uint32_t* source, size_t rows, size_t columns)


cdef inline bint has_short_rows(char* target, cnp.ndarray array) noexcept:
    """Whether it is like the `state.T` of a batched env, and no view of the memory it goes to."""
    return (cnp.PyArray_NDIM(array) == 2 and cnp.PyArray_DIM(array, 1) <= 16
            and cnp.PyArray_ITEMSIZE(array) == 4 and cnp.PyArray_ISFARRAY_RO(array)
            and cnp.PyArray_BASE(array) == NULL and <size_t>target % 4 == 0)


cdef inline int copy_strided(char* target, cnp.ndarray array) except -1:
    if has_short_rows(target, array):
        transpose_words(<uint32_t*>target, <uint32_t*>cnp.PyArray_DATA(array),
                        cnp.PyArray_DIM(array, 0), cnp.PyArray_DIM(array, 1))
        return 0
    view = new_view(array.descr, cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array), target, None)
    return cnp.PyArray_CopyInto(view, array)


cdef inline int copy_array(char* target, cnp.ndarray array, bint stream) except -1:
    """Stores `array` at `target` in C order. With `stream`, a large array bypasses the caches."""
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array)
    cdef int axis, ndim = cnp.PyArray_NDIM(array)
    if not cnp.PyArray_IS_C_CONTIGUOUS(array):
        return copy_strided(target, array)
    for axis in range(ndim):
        size *= cnp.PyArray_DIM(array, axis)
    if stream and size >= 16384:
        stream_bytes(target, cnp.PyArray_BYTES(array), size)
    else:
        memmove(target, cnp.PyArray_BYTES(array), size)
    return 0


cdef inline int commit_copies(PendingCopies* copies, bint stream) except -1:
    cdef Py_ssize_t i
    for i in range(copies.count):
        if copies.items[i].array == NULL:
            memcpy(copies.items[i].target, &copies.items[i].integer, sizeof(int64_t))
        else:
            copy_array(copies.items[i].target, <cnp.ndarray>copies.items[i].array, stream)
    return 0


cdef inline void close_copies(PendingCopies* copies) noexcept:
    cdef Py_ssize_t i
    for i in range(copies.count):
        Py_XDECREF(copies.items[i].array)
    if copies.items != copies.first:
        PyMem_Free(copies.items)
