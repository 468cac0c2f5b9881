"""Checks a batch of actions and splits it among the envs.

Nothing is converted: each env gets the value, type and dtype that iterating over the batch gives.
A batched env gets its rows as NumPy arrays, with the given dtype and the space's shape.
"""
import reprlib
from collections.abc import Mapping, Set
from itertools import accumulate

import numpy as np

from shmvec.errors import StructureError
from shmvec.spaces.tensors import without_tensors

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from shmvec.native.arrays cimport MAX_AXES, is_number
from shmvec.native.message cimport DICT_OF, SCALAR, TUPLE_OF, MessageWriter
from shmvec.native.node cimport ARRAY, DICT, TUPLE, CodecNode

cnp.import_array()

cdef tuple NUMBERS = (int, float, np.number)


@cython.final
cdef class ActionSplitter:
    """Writes each env's row of a batch of actions into a message.

    `load` checks a batch, and `put_row` then writes one of its rows. With `keyless`, an env gets
    the values of the outermost Dict as a tuple, without their keys. With `sizes`, the envs are
    batched, and `put_row` writes all rows of one.
    """

    def __init__(self, layout, keyless=False, list sizes=None):
        self.root = CodecNode(layout.root)
        self.keyless, self.sizes = keyless, sizes

    def check(self, action, env):
        """Raises ValueError if one env's action does not have the space's structure."""
        check_action(self.root, action, env)

    cdef int load(self, actions, Py_ssize_t count, list envs) except -1:
        self.columns = []
        if self.sizes is None:
            return load_node(self, self.root, actions, count, envs)
        sizes = self.sizes if envs is None else [self.sizes[env] for env in envs]
        self.firsts = list(accumulate(sizes, initial=0))
        if not is_plain(actions):
            actions = without_tensors(actions)
        return load_node(self, self.root, actions, self.firsts[count], None)

    cdef int put_row(self, MessageWriter writer, Py_ssize_t row) except -1:
        self.next_column = 0
        return put_node(self, self.root, writer, row)


cdef int load_node(ActionSplitter self, CodecNode node, batch, Py_ssize_t count,
                   list envs) except -1:
    cdef cnp.ndarray array
    if node.kind == DICT or node.kind == TUPLE:
        node.check_length(batch)
        for child in node.children:
            load_node(self, <CodecNode>child, node.pick(<CodecNode>child, batch), count, envs)
        return 0
    if node.kind == ARRAY and is_plain(batch):
        array = <cnp.ndarray>batch
        check_count(node, cnp.PyArray_DIM(array, 0), count)
        if not node.leaf.fits_loosely(cnp.PyArray_NDIM(array) - 1, cnp.PyArray_DIMS(array) + 1):
            raise ValueError(f"{node.path} has shape {batch.shape}, "
                             f"expected {(count, *node.leaf.shape_tuple())}")
        self.columns.append(cnp.PyArray_GETCONTIGUOUS(array))
        return 0
    cdef list items = split(node, batch, count)
    check_count(node, len(items), count)
    if node.kind == ARRAY:
        for row, item in enumerate(items):
            check_item(node, item, row if envs is None else envs[row])
    if node.kind == ARRAY and self.sizes is not None:
        stacked = np.array([np.reshape(item, node.leaf.shape_tuple()) for item in items])
        self.columns.append(stacked.astype(stacked.dtype.newbyteorder("="), copy=False))
    else:
        self.columns.append(items)
    return 0


cdef inline bint is_plain(batch) noexcept:
    return (cnp.PyArray_CheckExact(batch)
            and 0 < cnp.PyArray_NDIM(<cnp.ndarray>batch) <= MAX_AXES
            and is_number(cnp.PyArray_TYPE(<cnp.ndarray>batch))
            and cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>batch))


cdef list split(CodecNode node, batch, Py_ssize_t count):
    if node.layout_node.split is not None:
        return list(node.layout_node.split(batch))
    if type(batch) is list or not isinstance(batch, (str, bytes, Mapping, Set)):
        try:
            return list(batch)
        except TypeError:
            pass
    raise StructureError(f"{node.path} is {reprlib.repr(batch)}, expected a batch of {count}")


cdef inline int check_count(CodecNode node, Py_ssize_t found, Py_ssize_t count) except -1:
    if found != count:
        raise ValueError(f"{node.path} has length {found}, expected {count}: one for each env")
    return 0


cdef int check_action(CodecNode node, action, env) except -1:
    if node.kind == ARRAY:
        return check_item(node, action, env)
    if node.kind == DICT or node.kind == TUPLE:
        try:
            node.check_length(action)
            parts = [node.pick(<CodecNode>child, action) for child in node.children]
        except ValueError as error:
            raise ValueError(f"env {env}: {error}") from None
        for child, part in zip(node.children, parts):
            check_action(<CodecNode>child, part, env)
    return 0


cdef int check_item(CodecNode node, item, env) except -1:
    if node.leaf.fits(item) or (isinstance(item, NUMBERS) and node.leaf.fits_loosely(0, NULL)):
        return 0
    cdef cnp.ndarray array
    if hasattr(item, "shape") and not isinstance(item, (np.ndarray, np.generic)):
        array = np.broadcast_to(0, tuple(item.shape))  # a tensor, which may be on a device
    else:
        try:
            array = np.asarray(item)
        except ValueError:  # a ragged list
            array = np.asarray(None)
    if not is_number(cnp.PyArray_TYPE(array)):
        raise ValueError(f"env {env}: {node.path} is {reprlib.repr(item)}, expected numbers")
    if not node.leaf.fits_loosely(cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array)):
        raise ValueError(f"env {env}: {node.path} has shape {(<object>array).shape}, "
                         f"expected {node.leaf.shape_tuple()}")
    return 0


cdef int put_node(ActionSplitter splitter, CodecNode node, MessageWriter writer,
                  Py_ssize_t row) except -1:
    cdef Py_ssize_t opened
    cdef bint keyed
    if node.kind == DICT or node.kind == TUPLE:
        keyed = node.kind == DICT and not (splitter.keyless and node is splitter.root)
        opened = writer.open(DICT_OF if keyed else TUPLE_OF)
        for child in node.children:
            if keyed:
                writer.put((<CodecNode>child).key, node.path)
            put_node(splitter, <CodecNode>child, writer, row)
        writer.close(opened)
        return 0
    column = splitter.columns[splitter.next_column]
    splitter.next_column += 1
    if splitter.sizes is not None:
        return put_span(node, writer, column, splitter.firsts[row], splitter.firsts[row + 1])
    if type(column) is list:
        return writer.put((<list>column)[row], node.path)
    cdef cnp.ndarray array = <cnp.ndarray>column
    cdef int axis, ndim = cnp.PyArray_NDIM(array) - 1, type_num = cnp.PyArray_TYPE(array)
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array)
    for axis in range(ndim):
        size *= cnp.PyArray_DIM(array, axis + 1)
    memcpy(writer.add_array(type_num, ndim, cnp.PyArray_DIMS(array) + 1, size) if ndim else
           writer.add(SCALAR, type_num, 0, size), cnp.PyArray_BYTES(array) + row * size, size)
    return 0


cdef int put_span(CodecNode node, MessageWriter writer, column, Py_ssize_t first,
                  Py_ssize_t stop) except -1:
    if type(column) is list:
        return writer.put(node.layout_node.stack(column[first:stop]), node.path)
    cdef cnp.ndarray array = <cnp.ndarray>column
    cdef Py_ssize_t count = stop - first, size = cnp.PyArray_NBYTES(array) // len(array)
    cdef cnp.npy_intp shape[MAX_AXES]
    shape[0] = count
    memcpy(shape + 1, node.leaf.shape, node.leaf.ndim * sizeof(cnp.npy_intp))
    memcpy(writer.add_array(cnp.PyArray_TYPE(array), node.leaf.ndim + 1, shape, count * size),
           cnp.PyArray_BYTES(array) + first * size, count * size)
    return 0
