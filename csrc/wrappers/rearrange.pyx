"""Flattens observations and stacks frames.

The kernels handle Box, MultiBinary, Discrete, MultiDiscrete, Dict and Tuple, but not subclasses of
those. Any other space, and any value that does not plainly fit its space, is left to Gymnasium. So
the errors are Gymnasium's own.
"""
from collections import OrderedDict

import numpy as np
from gymnasium import spaces

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcmp, memcpy, memset

from shmvec.native.arrays cimport as_contiguous, is_like, is_number, new_array, new_view
from shmvec.native.wrapped cimport observation_space_of


cdef extern from "numpy/arrayobject.h":
    enum: NPY_BYTE_ORDER, NPY_LITTLE_ENDIAN
    bint PyArray_CanCastTypeTo(cnp.dtype source, cnp.dtype target, cnp.NPY_CASTING rule)

cnp.import_array()

cdef object BOX = spaces.Box, MULTI_BINARY = spaces.MultiBinary, DISCRETE = spaces.Discrete
cdef object MULTI_DISCRETE = spaces.MultiDiscrete, DICT = spaces.Dict, TUPLE = spaces.Tuple
cdef object ORDERED_DICT = OrderedDict, LONG = np.int64
cdef cnp.dtype INT64 = np.dtype(np.int64)


def flatten(env, otherwise, observation):
    """`gymnasium.spaces.flatten`, for the space that the env has now."""
    flat = flatten_part(observation_space_of(env), observation, True)
    return otherwise(observation) if flat is None else flat


cdef cnp.ndarray flatten_part(space, value, bint copy):
    kind = type(space)
    if kind is BOX or kind is MULTI_BINARY:
        return flatten_array(space.dtype, value, copy)
    if kind is DISCRETE:
        return one_hot(space, value)
    if kind is MULTI_DISCRETE:
        return one_hots(space, value)
    if (kind is not DICT and kind is not TUPLE) or not has_parts(space, value):
        return None
    cdef list parts = []
    children = space.spaces
    for key in children if kind is DICT else range(len(children)):
        if (part := flatten_part(children[key], value[key], False)) is None:
            return None
        parts.append(part)
    return cnp.PyArray_Concatenate(parts, 0) if parts else None


cdef cnp.ndarray flatten_array(cnp.dtype dtype, value, bint copy):
    if not cnp.PyArray_CheckExact(value):
        return None
    cdef cnp.ndarray array = value
    if not (is_native_number(array.descr) and is_native_number(dtype)):
        return None
    array = as_contiguous(array, dtype.type_num)
    if cnp.PyArray_NDIM(array) == 1 and (array is not value or not copy):
        return array
    cdef cnp.npy_intp size = cnp.PyArray_SIZE(array)
    cdef cnp.ndarray flat = new_array(dtype, 1, &size)
    memcpy(cnp.PyArray_DATA(flat), cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(flat))
    return flat


cdef cnp.ndarray one_hot(space, value):
    if not (is_int64(value) and space.dtype is INT64):
        return None
    cdef cnp.npy_intp size = space.n, start = space.start
    if not start <= <int64_t>value < start + size:
        return None
    cdef cnp.ndarray flat = zeros(size)
    (<int64_t*>cnp.PyArray_DATA(flat))[<int64_t>value - start] = 1
    return flat


cdef cnp.ndarray one_hots(space, value):
    nvec, start = space.nvec, space.start
    if not (space.dtype is INT64 and is_like(value, nvec) and is_like(value, start)
            and is_int64s(value) and is_int64s(nvec) and is_int64s(start)):
        return None
    cdef int64_t* values = <int64_t*>cnp.PyArray_DATA(value)
    cdef int64_t* sizes = <int64_t*>cnp.PyArray_DATA(nvec)
    cdef int64_t* starts = <int64_t*>cnp.PyArray_DATA(start)
    cdef Py_ssize_t i, offset = 0, count = cnp.PyArray_SIZE(value)
    for i in range(count):
        if not starts[i] <= values[i] < starts[i] + sizes[i]:
            return None
        offset += sizes[i]
    cdef cnp.ndarray flat = zeros(offset)
    offset = 0
    for i in range(count):
        (<int64_t*>cnp.PyArray_DATA(flat))[offset + values[i] - starts[i]] = 1
        offset += sizes[i]
    return flat


def stack_frames(wrapper, result):
    """What FrameStackObservation.step makes of its env's result, or None with nothing changed."""
    if type(result) is not tuple or len(<tuple>result) != 5:
        return None
    observation, reward, terminated, truncated, info = <tuple>result
    queue = wrapper.obs_queue
    cdef list frames = list(queue)
    if not frames or len(frames) != queue.maxlen:
        return None
    del frames[0]
    frames.append(observation)
    stacked = stack_part(observation_space_of(wrapper.env), frames, wrapper.stacked_obs)
    if stacked is None:
        return None
    queue.append(observation)
    return stacked, reward, terminated, truncated, info


cdef stack_part(space, list frames, template):
    kind = type(space)
    if kind is BOX or kind is DISCRETE or kind is MULTI_DISCRETE or kind is MULTI_BINARY:
        return stack_leaves(frames, template) if cnp.PyArray_CheckExact(template) else None
    if (kind is not DICT and kind is not TUPLE) or not has_parts(space, template):
        return None
    for frame in frames:
        if not has_parts(space, frame):
            return None
    cdef dict parts = {}
    children = space.spaces
    for key in children if kind is DICT else range(len(children)):
        part = stack_part(children[key], [frame[key] for frame in frames], template[key])
        if part is None:
            return None
        parts[key] = part
    return parts if kind is DICT else tuple(parts.values())


cdef cnp.ndarray stack_leaves(list frames, cnp.ndarray template):
    cdef cnp.dtype dtype = template.descr
    cdef int ndim = cnp.PyArray_NDIM(template) - 1
    cdef cnp.npy_intp* shape = cnp.PyArray_DIMS(template) + 1
    if ndim < 0 or template.shape[0] != len(frames) or not is_native_number(dtype):
        return None
    cdef cnp.ndarray array, stacked = new_array(dtype, ndim + 1, shape - 1)
    cdef char* target = cnp.PyArray_BYTES(stacked)
    cdef Py_ssize_t nbytes = cnp.PyArray_NBYTES(stacked) // len(frames)
    for frame in frames:
        if ndim == 0 and dtype is INT64 and is_int64(frame):
            (<int64_t*>target)[0] = frame
        elif not cnp.PyArray_CheckExact(frame):
            return None
        else:
            array = frame
            if cnp.PyArray_NDIM(array) != ndim or (
                    ndim and memcmp(cnp.PyArray_DIMS(array), shape, ndim * sizeof(cnp.npy_intp))):
                return None
            if array.descr is dtype and cnp.PyArray_IS_C_CONTIGUOUS(array):
                memcpy(target, cnp.PyArray_DATA(array), nbytes)
            elif PyArray_CanCastTypeTo(array.descr, dtype, cnp.NPY_SAME_KIND_CASTING):
                cnp.PyArray_CopyInto(new_view(dtype, ndim, shape, target, stacked), array)
            else:
                return None
        target += nbytes
    return stacked


def push_frames(stacks, frames, int axis, int depth):
    """Returns a copy of `stacks` in which `frames` are the newest frames, and the oldest are gone.

    Each stack has `depth` frames along `axis`. Returns None unless both arguments are plain arrays
    of numbers whose shapes match.
    """
    if not (cnp.PyArray_CheckExact(stacks) and cnp.PyArray_CheckExact(frames)):
        return None
    cdef cnp.ndarray old = stacks, newest = frames
    cdef int each, ndim = cnp.PyArray_NDIM(old)
    if axis < 0:
        axis += ndim
    if not (0 < axis < ndim == cnp.PyArray_NDIM(newest) and cnp.PyArray_SIZE(old)
            and is_native_number(old.descr) and is_native_number(newest.descr)):
        return None
    cdef Py_ssize_t count = 1
    for each in range(ndim):
        if old.shape[each] != newest.shape[each] * (depth if each == axis else 1):
            return None
        if each < axis:
            count *= old.shape[each]
    old = as_contiguous(old, cnp.PyArray_TYPE(old))
    newest = as_contiguous(newest, cnp.PyArray_TYPE(old))
    cdef cnp.ndarray pushed = new_array(old.descr, ndim, cnp.PyArray_DIMS(old))
    push(<uint8_t*>cnp.PyArray_DATA(old), <uint8_t*>cnp.PyArray_DATA(newest), count,
         cnp.PyArray_NBYTES(newest) // count, depth, <uint8_t*>cnp.PyArray_DATA(pushed))
    return pushed


cdef void push(uint8_t* old, uint8_t* newest, Py_ssize_t count, Py_ssize_t size, int depth,
               uint8_t* pushed) noexcept:
    """Writes `old` to `pushed`, dropping each stack's first piece and appending one from `newest`.

    There are `count` stacks, each of `depth` pieces of `size` bytes.
    """
    cdef Py_ssize_t i
    cdef uint32_t pixel
    if size == 1 and depth == 4 and NPY_BYTE_ORDER == NPY_LITTLE_ENDIAN:  # as for Atari's frames
        for i in range(count):
            memcpy(&pixel, old + 4 * i, 4)
            pixel = pixel >> 8 | <uint32_t>newest[i] << 24
            memcpy(pushed + 4 * i, &pixel, 4)
        return
    memcpy(pushed, old + size, (count * depth - 1) * size)
    pushed += (depth - 1) * size
    if size == 1:  # a constant size makes each copy a move or two
        scatter(pushed, newest, count, 1, depth)
    elif size == 3:
        scatter(pushed, newest, count, 3, depth)
    elif size == 4:
        scatter(pushed, newest, count, 4, depth)
    else:
        scatter(pushed, newest, count, size, depth)


cdef inline void scatter(uint8_t* target, uint8_t* pieces, Py_ssize_t count, Py_ssize_t size,
                         int depth) noexcept:
    cdef Py_ssize_t i
    for i in range(count):
        memcpy(target + i * depth * size, pieces + i * size, size)


cdef bint has_parts(space, value) except -1:
    """Whether `value` is a plain container with all that the Dict or Tuple `space` names."""
    if type(space) is TUPLE:
        return (type(value) is tuple or type(value) is list) and len(value) == len(space.spaces)
    if type(value) is not dict and type(value) is not ORDERED_DICT:
        return False
    for key in space.spaces:
        if key not in value:
            return False
    return True


cdef inline bint is_native_number(cnp.dtype dtype) noexcept:
    return is_number(dtype.type_num) and cnp.PyArray_ISNBO(dtype.byteorder)


cdef inline bint is_int64(value) except -1:
    return type(value) is LONG or (type(value) is int and abs(value) < 2 ** 62)


cdef inline bint is_int64s(cnp.ndarray array) noexcept:
    return array.descr is INT64 and cnp.PyArray_ISCARRAY_RO(array)


cdef inline cnp.ndarray zeros(cnp.npy_intp size):
    cdef cnp.ndarray array = new_array(INT64, 1, &size)
    memset(cnp.PyArray_DATA(array), 0, size * sizeof(int64_t))
    return array
