"""Samples discrete actions from logits, with random numbers that were drawn beforehand."""
import numpy as np

cimport numpy as cnp
from libc.math cimport INFINITY, exp
from libc.stdint cimport int64_t

from shmvec.native.arrays cimport as_contiguous, new_array

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64)


def choose(logits, uniforms, tuple sizes not None):
    """Returns an array of (rows, len(sizes)) choices. Each row depends only on its own inputs.

    A row of `logits` has `sizes[0]` entries for its first choice, then `sizes[1]`, and so on.
    `uniforms` has a number from [0, 1) for each choice. Raises ValueError for logits that are no
    distribution, such as NaN.
    """
    cdef cnp.ndarray weights = as_contiguous(logits, cnp.NPY_DOUBLE)
    cdef cnp.ndarray draws = as_contiguous(uniforms, cnp.NPY_DOUBLE)
    cdef Py_ssize_t size, place = 0, rows = len(weights)
    if cnp.PyArray_SIZE(weights) != rows * sum(sizes) or draws.size != rows * len(sizes):
        raise ValueError(f"logits of shape {logits.shape} do not fit choices among {sizes}")
    cdef cnp.ndarray result = new_array(INT64, 2, [rows, len(sizes)])
    cdef int64_t* chosen = <int64_t*>cnp.PyArray_DATA(result)
    cdef const double* start = <double*>cnp.PyArray_DATA(weights)
    for _ in range(rows):
        for size in sizes:
            chosen[place] = choose_one(start, size, (<double*>cnp.PyArray_DATA(draws))[place])
            start, place = start + size, place + 1
    return result


cdef Py_ssize_t choose_one(const double* logits, Py_ssize_t size, double uniform) except -1:
    """Returns the first entry at which the running sum of the probabilities exceeds `uniform`."""
    cdef double largest = -INFINITY, total = 0, reached = 0
    cdef Py_ssize_t i
    for i in range(size):
        largest = max(largest, logits[i])
    for i in range(size):
        total += exp(logits[i] - largest)
    for i in range(size):
        reached += exp(logits[i] - largest)
        if reached > uniform * total:
            return i
    raise ValueError("the policy's logits have invalid values, such as NaN")
