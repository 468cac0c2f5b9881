"""Writes nested values into a batch's columns and reads them back.

A batch has one column for each leaf, and one row in that column for each value. A codec owns no
memory, and does not check row numbers. Its callers do both.
"""
import mmap
import reprlib

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy, memmove

from shmvec.native.arrays cimport MAX_AXES, PyArray_Scalar, PyInt64ScalarObject, new_array, new_view
from shmvec.native.leaf cimport Leaf
from shmvec.native.memory cimport Memory
from shmvec.native.node cimport ARRAY, CUSTOM, DICT, PACKED, ONE_OF, TEXT, TUPLE, CodecNode
from shmvec.native.copies cimport (PendingCopies, close_copies, commit_copies, detach_array,
                                   open_copies, plan_array, plan_integer)

cnp.import_array()

cdef type INT64 = np.int64
cdef tuple MAPPINGS = (Memory, memoryview, mmap.mmap)


cdef struct Selection:
    char* batch
    const Py_ssize_t* rows    # NULL for rows 0 to count - 1
    Py_ssize_t count
    PyObject* owner           # the base of any view; NULL to copy everything
    Py_ssize_t smallest_view  # leaves with fewer bytes per row are copied
    const char* present       # NULL, or a mask of the rows that hold a value


@cython.final
cdef class Codec:
    """Writes and reads the batches of one layout. codec.pxd explains the arguments."""

    def __init__(self, layout, bint stream=False, smallest_view=0, bint viewed=False):
        self.viewed = viewed
        self.stream = stream
        self.smallest_view = smallest_view
        self.root = CodecNode(layout.root)
        self.n = layout.n
        self.nbytes = layout.nbytes
        self.packed_paths = layout.packed_paths

    cdef int write_row(self, char* batch, Py_ssize_t row, value, list packed) except -1:
        cdef PendingCopies copies
        if (self.root.kind == ARRAY and not self.stream and self.root.leaf.fits(value)
                and cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>value)):
            # The value is one array that fits. Nothing can fail, so the copy needs no plan.
            memmove(address(self.root, batch, row), cnp.PyArray_DATA(<cnp.ndarray>value),
                    self.root.leaf.nbytes)
            return 0
        open_copies(&copies)
        try:
            plan_row(&copies, self.root, batch, row, value, packed)
            if self.viewed and copies.count > 1:
                detach_views(&copies, batch, self.nbytes)
            return commit_copies(&copies, self.stream)
        finally:
            close_copies(&copies)

    cdef int write_rows(self, char* batch, list rows, values) except -1:
        cdef PendingCopies copies
        open_copies(&copies)
        try:
            plan_rows(&copies, self.root, batch, rows, values)
            if self.viewed and copies.count > 1:
                detach_views(&copies, batch, self.nbytes)
            return commit_copies(&copies, self.stream)
        finally:
            close_copies(&copies)

    cdef int write_span(self, char* batch, Py_ssize_t first, Py_ssize_t count, values,
                        list packed) except -1:
        cdef PendingCopies copies
        open_copies(&copies)
        try:
            plan_span(&copies, self.root, batch, first, count, values, packed)
            return commit_copies(&copies, self.stream)
        finally:
            close_copies(&copies)

    cdef read_row(self, char* batch, Py_ssize_t row, packed):
        return decode_row(self.root, batch, row, packed)

    cdef read_rows(self, char* batch, const Py_ssize_t* rows, Py_ssize_t count, list packed):
        cdef Selection selection = Selection(batch, rows, count, NULL, 0, NULL)
        return decode_rows(self.root, &selection, packed)

    cdef read_batch(self, char* batch, owner, list packed, const char* present=NULL):
        cdef Selection selection = Selection(
            batch, NULL, self.n, <PyObject*>owner, self.smallest_view, present)
        if owner is None:
            selection.owner = NULL
        return decode_rows(self.root, &selection, packed)

    cdef void copy_rows(self, char* batch, Py_ssize_t row, Codec other, char* source,
                        Py_ssize_t origin, Py_ssize_t count) noexcept:
        copy_columns(self.root, batch, row, other.root, source, origin, count)


cdef inline char* address(CodecNode node, char* batch, Py_ssize_t row) noexcept:
    return batch + node.offset + row * node.leaf.nbytes


cdef void copy_columns(CodecNode node, char* batch, Py_ssize_t row, CodecNode other, char* source,
                       Py_ssize_t origin, Py_ssize_t count) noexcept:
    cdef Py_ssize_t i
    if node.leaf is not None:
        memcpy(address(node, batch, row), address(other, source, origin), count * node.leaf.nbytes)
    for i in range(len(node.children)):
        copy_columns(<CodecNode>node.children[i], batch, row,
                     <CodecNode>other.children[i], source, origin, count)


cdef int plan_row(PendingCopies* copies, CodecNode node, char* batch, Py_ssize_t row, value,
                  list packed) except -1:
    if node.kind == ARRAY:
        return plan_leaf(copies, node.leaf, address(node, batch, row), value)
    if node.kind == DICT or node.kind == TUPLE:
        node.check_length(value)
        for child in node.children:
            part = node.pick(<CodecNode>child, value)
            plan_row(copies, <CodecNode>child, batch, row, part, packed)
    elif node.kind == PACKED:
        packed.append(value)
    elif node.kind == TEXT:
        plan_array(copies, address(node, batch, row), encode_text(node, value))
    elif node.kind == ONE_OF:
        choice = choice_of(node, value)
        plan_integer(copies, address(node, batch, row), choice)
        plan_row(copies, <CodecNode>node.children[choice], batch, row, value[1], packed)
    else:
        plan_encoded(copies, node, batch, row, value)
    return 0


cdef int plan_encoded(PendingCopies* copies, CodecNode node, char* batch, Py_ssize_t row,
                      value) except -1:
    cdef Py_ssize_t i, first = copies.count
    plan_row(copies, <CodecNode>node.children[0], batch, row, node.layout_node.encode(value), None)
    for i in range(first, copies.count):  # the encoder may fill the same array next time
        if copies.items[i].array != NULL:
            detach_array(copies.items + i)
    return 0


cdef inline int plan_leaf(PendingCopies* copies, Leaf leaf, char* target, value) except -1:
    cdef int64_t integer
    cdef int overflow
    if leaf.fits(value):
        return plan_array(copies, target, value)
    if leaf.type_num == cnp.NPY_INT64 and leaf.nbytes == sizeof(int64_t):
        if type(value) is INT64:
            return plan_integer(copies, target, (<PyInt64ScalarObject*>value).obval)
        if PyLong_CheckExact(value):
            integer = PyLong_AsLongLongAndOverflow(value, &overflow)
            if not overflow:
                return plan_integer(copies, target, integer)
    return plan_array(copies, target, leaf.conform(value))


cdef int plan_rows(PendingCopies* copies, CodecNode node, char* batch, list rows, values) except -1:
    if node.kind == DICT or node.kind == TUPLE:
        node.check_length(values)
        for child in node.children:
            plan_rows(copies, <CodecNode>child, batch, rows, node.pick(<CodecNode>child, values))
        return 0
    for row, value in zip(rows, checked_rows(node, values, len(rows))):
        plan_row(copies, node, batch, row, value, None)
    return 0


cdef int plan_span(PendingCopies* copies, CodecNode node, char* batch, Py_ssize_t first,
                   Py_ssize_t count, values, list packed) except -1:
    cdef Leaf column
    if node.kind == ARRAY:
        column = Leaf(node.path, node.leaf.dtype, (count, *node.leaf.shape_tuple()))
        return plan_leaf(copies, column, address(node, batch, first), values)
    if node.kind == DICT or node.kind == TUPLE:
        node.check_length(values)
        for child in node.children:
            part = node.pick(<CodecNode>child, values)
            plan_span(copies, <CodecNode>child, batch, first, count, part, packed)
        return 0
    if node.layout_node.split is not None:
        values = list(node.layout_node.split(values))
    if node.kind != PACKED:
        return plan_rows(copies, node, batch, list(range(first, first + count)), values)
    packed.append(tuple(checked_rows(node, values, count)))
    return 0


cdef checked_rows(CodecNode node, values, Py_ssize_t count):
    if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise ValueError(f"{node.path} is {reprlib.repr(values)}, expected {count} rows")
    if len(values) != count:
        raise ValueError(f"{node.path} has {len(values)} rows, expected {count}")
    return values


cdef int detach_views(PendingCopies* copies, char* batch, Py_ssize_t nbytes) except -1:
    """Copies each source that may view the batch, since an earlier copy could overwrite it."""
    cdef Py_ssize_t i
    for i in range(1, copies.count):
        if copies.items[i].array != NULL and may_view(
                <cnp.ndarray>copies.items[i].array, batch, nbytes):
            detach_array(copies.items + i)
    return 0


cdef bint may_view(cnp.ndarray array, char* batch, Py_ssize_t nbytes) except -1:
    cdef char* low = cnp.PyArray_BYTES(array)
    cdef char* high = low + cnp.PyArray_ITEMSIZE(array)
    cdef Py_ssize_t extent
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        extent = (cnp.PyArray_DIM(array, axis) - 1) * cnp.PyArray_STRIDE(array, axis)
        if extent < 0:
            low += extent
        else:
            high += extent
    if low < batch + nbytes and batch < high:
        return True
    cdef PyObject* base = cnp.PyArray_BASE(array)
    while base != NULL and cnp.PyArray_Check(<object>base):
        base = cnp.PyArray_BASE(<cnp.ndarray>base)
    # An array over any mapping may view the batch's own pages at another address.
    return base != NULL and isinstance(<object>base, MAPPINGS)


cdef cnp.ndarray encode_text(CodecNode node, value):
    """Returns a Text value as it is stored: each code point plus one, then zeros as padding."""
    if not isinstance(value, str):
        raise ValueError(f"{node.path} is {reprlib.repr(value)}, expected a string")
    cdef str text = str.__str__(value)
    if len(text) > node.leaf.shape[0]:
        raise ValueError(
            f"{node.path} has {len(text)} characters, expected at most {node.leaf.shape[0]}")
    if not node.layout_node.characters.issuperset(text):
        foreign = min(set(text) - node.layout_node.characters)
        raise ValueError(f"{node.path} holds {foreign!r}, which is not in the space's charset")
    cdef cnp.ndarray codes = cnp.PyArray_ZEROS(1, node.leaf.shape, cnp.NPY_UINT32, 0)
    cdef Py_ssize_t i
    for i in range(len(text)):
        (<uint32_t*>cnp.PyArray_DATA(codes))[i] = <uint32_t>(<Py_UCS4>text[i]) + 1
    return codes


cdef str decode_text(CodecNode node, const char* source):
    cdef list characters = []
    cdef uint32_t code
    cdef Py_ssize_t i
    for i in range(node.leaf.shape[0]):
        memcpy(&code, source + i * sizeof(code), sizeof(code))
        if code == 0:
            break
        characters.append(chr(code - 1))
    return "".join(characters)


cdef Py_ssize_t choice_of(CodecNode node, value) except -1:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise ValueError(f"{node.path} is {reprlib.repr(value)}, expected (index, value)")
    return check_choice(node, node.leaf.conform(value[0]).item())


cdef Py_ssize_t check_choice(CodecNode node, int64_t choice) except -1:
    if not 0 <= choice < len(node.children):
        raise ValueError(f"{node.path} chooses space {choice} of {len(node.children)}")
    return choice


cdef decode_row(CodecNode node, char* batch, Py_ssize_t row, packed):
    cdef cnp.ndarray array
    cdef int64_t choice
    if node.kind == ARRAY:
        array = new_array(node.leaf.dtype, node.leaf.ndim, node.leaf.shape)
        memcpy(cnp.PyArray_DATA(array), address(node, batch, row), node.leaf.nbytes)
        if node.scalar:
            return PyArray_Scalar(cnp.PyArray_DATA(array), node.leaf.dtype, NULL)
        return array
    if node.kind == DICT:
        return {(<CodecNode>child).key: decode_row(<CodecNode>child, batch, row, packed)
                for child in node.children}
    if node.kind == TUPLE:
        return tuple([decode_row(<CodecNode>child, batch, row, packed) for child in node.children])
    if node.kind == PACKED:
        return packed[node.offset]
    if node.kind == TEXT:
        return decode_text(node, address(node, batch, row))
    if node.kind == CUSTOM:
        return node.layout_node.decode(decode_row(<CodecNode>node.children[0], batch, row, packed))
    memcpy(&choice, address(node, batch, row), sizeof(choice))
    check_choice(node, choice)  # another program may have written this memory
    return INT64(choice), decode_row(<CodecNode>node.children[choice], batch, row, packed)


cdef decode_rows(CodecNode node, Selection* selection, list packed):
    cdef Py_ssize_t i
    if node.kind == ARRAY:
        return decode_column(node, selection)
    if node.kind == DICT:
        return {(<CodecNode>child).key: decode_rows(<CodecNode>child, selection, packed)
                for child in node.children}
    if node.kind == TUPLE:
        return tuple([decode_rows(<CodecNode>child, selection, packed) for child in node.children])
    return node.layout_node.stack([
        decode_row(node, selection.batch, selection.rows[i] if selection.rows else i,
                   packed[i] if packed else None)
        if selection.present == NULL or selection.present[i] else None
        for i in range(selection.count)])


cdef cnp.ndarray decode_column(CodecNode node, Selection* selection):
    cdef Leaf leaf = node.leaf
    cdef char* column = address(node, selection.batch, 0)
    cdef cnp.npy_intp shape[MAX_AXES]
    cdef Py_ssize_t i
    shape[0] = selection.count
    for i in range(leaf.ndim):
        shape[i + 1] = leaf.shape[i]
    if selection.owner != NULL and leaf.nbytes >= selection.smallest_view:
        return new_view(leaf.dtype, leaf.ndim + 1, shape, column, <object>selection.owner)
    cdef cnp.ndarray copy = new_array(leaf.dtype, leaf.ndim + 1, shape)
    cdef char* target = cnp.PyArray_BYTES(copy)
    if selection.rows == NULL:
        memcpy(target, column, selection.count * leaf.nbytes)
        return copy
    for i in range(selection.count):
        memcpy(target + i * leaf.nbytes, column + selection.rows[i] * leaf.nbytes, leaf.nbytes)
    return copy
