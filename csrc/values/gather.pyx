"""Copies chosen rows of a batch into arrays or tensors that the user has made."""
import numpy as np

cimport numpy as cnp
from libc.string cimport memcpy

from shmvec.native.codec cimport Codec, may_view
from shmvec.native.node cimport ARRAY, DICT, TUPLE, CodecNode

cnp.import_array()


cdef int gather_into(Codec codec, char* batch, const Py_ssize_t* rows, Py_ssize_t count,
                     out) except -1:
    """Copies the batch's `rows` into `out`. Nothing is written unless all of `out` fits.

    A part of `out` that may overlap the batch is written only after the whole batch has been read.
    """
    cdef list leaves = [], staged = []
    cdef CodecNode node
    cdef cnp.ndarray target
    cdef Py_ssize_t i, size
    find_targets(codec.root, out, count, leaves)
    for node, target in leaves:
        if (not cnp.PyArray_EquivTypes(target.descr, node.leaf.dtype)
                or not cnp.PyArray_IS_C_CONTIGUOUS(target)
                or may_view(target, batch, codec.nbytes)):
            staged.append((target, np.empty((<object>target).shape, node.leaf.dtype)))
            target = staged[len(staged) - 1][1]
        size = node.leaf.nbytes
        for i in range(count):
            memcpy(cnp.PyArray_BYTES(target) + i * size, batch + node.offset + rows[i] * size, size)
    for target, copy in staged:
        np.copyto(target, copy)
    return 0


cdef int find_targets(CodecNode node, out, Py_ssize_t count, list leaves) except -1:
    if node.kind == DICT or node.kind == TUPLE:
        node.check_length(out)
        for child in node.children:
            find_targets(<CodecNode>child, node.pick(<CodecNode>child, out), count, leaves)
        return 0
    where = f"out for {node.path}"
    if node.kind != ARRAY:
        raise TypeError(f"there can be no {where}, which is not read as an array")
    try:
        array = np.asarray(out)
    except Exception as error:  # such as a tensor on a GPU, or one that needs a gradient
        raise TypeError(f"{where} cannot be written to: {error}") from error
    if not array.flags.writeable or (array is not out and array.flags.owndata):
        raise TypeError(f"{where} must be a writable array or tensor, not a {type(out).__name__}")
    if array.shape != (shape := (count, *node.leaf.shape_tuple())):
        raise ValueError(f"{where} has shape {array.shape}, expected {shape}")
    if 0 in [stride for stride, length in zip(array.strides, shape) if length > 1 and array.size]:
        raise ValueError(f"{where} is expanded, so its elements share memory")
    if array.dtype != node.leaf.dtype and not holds_all(array.dtype, node.leaf.dtype):
        raise ValueError(f"{where} is {array.dtype}, which cannot hold every {node.leaf.dtype}")
    leaves.append((node, array))
    return 0


cdef bint holds_all(wide, narrow) except -1:
    """Whether the dtype `wide` holds every value of the dtype `narrow` exactly.

    `np.can_cast` is not enough: it calls a cast from int64 to float64 safe, although that rounds.
    """
    rounds = narrow.kind in "iu" and wide.kind in "fc" and narrow.itemsize == 8
    return wide.kind in "biufc" and np.can_cast(narrow, wide) and not rounds
