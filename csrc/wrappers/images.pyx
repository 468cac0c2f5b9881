"""Turns frames grey, and shrinks them as OpenCV's INTER_AREA does. pixels.h has the loops."""
import math

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint8_t

from shmvec.native.arrays cimport as_contiguous, new_array


cdef extern from "pixels.h":
    enum: WINDOW_BYTES
    ctypedef struct column_term
    ctypedef struct row_term
    ctypedef struct shrink_plan:
        const column_term* columns
        const row_term* rows
        Py_ssize_t groups, terms, row_terms, source_width, target_width
    bint has_kernels()
    uint8_t gray_of(uint8_t red, uint8_t green, uint8_t blue)
    Py_ssize_t gray_in_eights(const uint8_t* rgb, Py_ssize_t count, uint8_t* gray)
    void shrink(const shrink_plan* plan, const uint8_t* source, uint8_t* target, float* scratch)

cnp.import_array()

cdef cnp.dtype UINT8 = np.dtype(np.uint8)
cdef object COLUMN_TERM = np.dtype([("picks", "u1", (8, 4)), ("weights", "f4", 8),
                                    ("windows", "i4", 2)])
cdef object ROW_TERM = np.dtype([("source", "i4"), ("target", "i4"), ("weight", "f4")])


def grayscale(bint keep_dim, otherwise, frame):
    """Converts an RGB frame of uint8 as GrayscaleObservation does. Others go to `otherwise`."""
    if not (is_bytes(frame) and cnp.PyArray_NDIM(frame) == 3 and cnp.PyArray_DIM(frame, 2) == 3):
        return otherwise(frame)
    cdef cnp.ndarray rgb = frame
    cdef Py_ssize_t x, y, height = rgb.shape[0], width = rgb.shape[1]
    cdef Py_ssize_t down = rgb.strides[0], across = rgb.strides[1], channel = rgb.strides[2]
    cdef cnp.ndarray result = new_array(UINT8, 2 + keep_dim, [height, width, 1])
    cdef uint8_t* gray = <uint8_t*>cnp.PyArray_DATA(result)
    cdef uint8_t* row
    if cnp.PyArray_IS_C_CONTIGUOUS(rgb):
        height, width, across = 1, height * width, 3
    cdef bint packed = across == 3 and channel == 1 and has_kernels()
    for y in range(height):
        row = <uint8_t*>cnp.PyArray_DATA(rgb) + y * down
        for x in range(gray_in_eights(row, width, gray) if packed else 0, width):
            gray[x] = gray_of(row[x * across], row[x * across + channel],
                              row[x * across + 2 * channel])
        gray += width
    return result


@cython.final
cdef class Shrinker:
    """Shrinks frames of one shape. Made by `plan_shrinker`."""
    cdef shrink_plan plan
    cdef cnp.ndarray columns, rows, scratch
    cdef tuple source
    cdef cnp.npy_intp target[3]

    def __call__(self, frame):
        """Returns the shrunk frame, or None if `frame` has another shape or is not of uint8."""
        if not is_bytes(frame) or frame.shape != self.source:
            return None
        cdef cnp.ndarray source = as_contiguous(frame, cnp.NPY_UINT8)
        cdef cnp.ndarray result = new_array(UINT8, source.ndim, self.target)
        shrink(&self.plan, <uint8_t*>cnp.PyArray_DATA(source), <uint8_t*>cnp.PyArray_DATA(result),
               <float*>cnp.PyArray_DATA(self.scratch))
        return result


def plan_shrinker(tuple source, tuple target):
    """Returns a Shrinker from the shape `source` to the (height, width) `target`, or None.

    The result is None where OpenCV uses another method, as it does to enlarge a frame or to shrink
    both axes by whole factors. It is also None if the CPU has no kernel, or if the bytes that the
    kernel needs at once do not fit its windows (see pixels.h).
    """
    (height, width), channels = source[:2], math.prod(source[2:])
    if not (has_kernels() and len(source) <= 3 and channels <= 4
            and width * channels >= WINDOW_BYTES and height >= target[0] and width >= target[1]
            and (height % target[0] or width % target[1])):
        return None
    across = areas(width, target[1])
    groups, terms = (target[1] * channels + 7) // 8, max(map(len, across))
    # For each byte of a target row, these are the places and weights of the source bytes that it
    # sums. A byte that needs fewer than `terms` repeats its last place, with a weight of 0.
    places = np.array([[area[min(term, len(area) - 1)][0] * channels + channel
                        for term in range(terms)]
                       for area in across for channel in range(channels)])
    weights = np.repeat([[weight for _, weight in area] + [0] * (terms - len(area))
                         for area in across], channels, 0)
    padding = (0, 8 * groups - len(places)), (0, 0)
    places = np.pad(places, padding, "edge").reshape(groups, 2, 4, terms).transpose(0, 3, 1, 2)
    windows = np.minimum(places.min(3, keepdims=True), width * channels - WINDOW_BYTES)
    if (places - windows).max() >= WINDOW_BYTES:
        return None
    columns = np.zeros((groups, terms), COLUMN_TERM)
    columns["picks"] = 0x80
    columns["picks"][..., 0] = (places - windows).reshape(groups, terms, 8)
    columns["weights"] = np.pad(weights, padding).reshape(groups, 8, terms).transpose(0, 2, 1)
    columns["windows"] = windows[..., 0]

    cdef Shrinker self = Shrinker.__new__(Shrinker)
    self.source, self.target, self.columns = source, (*target, channels), columns
    self.rows = np.array([(place, row, weight) for row, area in enumerate(areas(height, target[0]))
                          for place, weight in area], ROW_TERM)
    self.scratch = np.empty(18 * groups, np.float32)
    self.plan = shrink_plan(
        <column_term*>cnp.PyArray_DATA(self.columns), <row_term*>cnp.PyArray_DATA(self.rows),
        groups, terms, len(self.rows), width * channels, target[1] * channels)
    return self


cdef list areas(Py_ssize_t source, Py_ssize_t target):
    """For each target pixel along an axis, the source pixels that it covers, and their weights."""
    cdef double start, stop, length, scale = 1 / (<double>target / source)
    cdef list result = [], area
    for pixel in range(target):
        start = pixel * scale
        stop, length = start + scale, min(scale, source - start)
        last = min(math.floor(stop), source - 1)
        first = min(math.ceil(start), last)
        area = [(whole, 1 / length) for whole in range(first, last)]
        if first - start > 1e-3:  # OpenCV ignores slivers
            area.insert(0, (first - 1, (first - start) / length))
        if stop - last > 1e-3:
            area.append((last, min(stop - last, 1, length) / length))
        result.append(area)
    return result


cdef inline bint is_bytes(frame) noexcept:
    return cnp.PyArray_CheckExact(frame) and cnp.PyArray_TYPE(<cnp.ndarray>frame) == cnp.NPY_UINT8
