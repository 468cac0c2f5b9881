"""Kernels for an Atari screen, whose bytes are the numbers of colours in the console's palette.

A screen consists of long runs of one colour. So both loops compare eight bytes with the eight
before them, and look at single bytes only where those differ.
"""
import numpy as np

cimport numpy as cnp
from libc.stdint cimport uint8_t
from libc.string cimport memcmp, memcpy

from shmvec.native.arrays cimport new_array

cnp.import_array()

cdef cnp.dtype UINT8 = np.dtype(np.uint8)

cdef enum:
    RUN = 8
    COLOURS = 256


def has_only(cnp.ndarray screen not None, cnp.ndarray known not None):
    """Whether `known`, which has a byte for each colour, is true for all of the screen's."""
    cdef Py_ssize_t place = 0, size = cnp.PyArray_SIZE(screen)
    cdef const uint8_t* pixels = bytes_of(screen, size)
    cdef const uint8_t* is_known = bytes_of(known, COLOURS)
    while place < size:
        for place in range(place, min(place + RUN, size)):
            if not is_known[pixels[place]]:
                return False
        place += 1
        while place + RUN <= size and repeats(pixels + place):
            place += RUN
    return True


def look_up_pairs(cnp.ndarray table not None, cnp.ndarray first not None,
                  cnp.ndarray second not None):
    """Returns `table[first, second]`, for two screens and a table of 256 by 256 bytes."""
    cdef Py_ssize_t place = 0, size = cnp.PyArray_SIZE(first)
    cdef const uint8_t* pairs = bytes_of(table, COLOURS * COLOURS)
    cdef const uint8_t* one = bytes_of(first, size)
    cdef const uint8_t* other = bytes_of(second, size)
    cdef cnp.ndarray result = new_array(UINT8, first.ndim, cnp.PyArray_DIMS(first))
    cdef uint8_t* target = <uint8_t*>cnp.PyArray_DATA(result)
    cdef uint8_t run[RUN]
    while place < size:
        for place in range(place, min(place + RUN, size)):
            target[place] = pairs[one[place] * COLOURS + other[place]]
        place += 1
        if place + RUN > size:
            continue
        memcpy(run, target + place - RUN, RUN)
        while place + RUN <= size and repeats(one + place) and repeats(other + place):
            memcpy(target + place, run, RUN)
            place += RUN
    return result


cdef inline bint repeats(const uint8_t* pixels) noexcept:
    return memcmp(pixels, pixels - RUN, RUN) == 0


cdef const uint8_t* bytes_of(cnp.ndarray array, Py_ssize_t size) except NULL:
    if not (cnp.PyArray_TYPE(array) == cnp.NPY_UINT8 and cnp.PyArray_IS_C_CONTIGUOUS(array)
            and cnp.PyArray_SIZE(array) == size):
        raise ValueError(f"expected {size} contiguous bytes")
    return <const uint8_t*>cnp.PyArray_DATA(array)
