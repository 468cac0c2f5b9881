"""The format of everything in a mailbox: actions, infos, and leaves without a column.

A message describes itself, so the two sides share no schema that could go stale. Numbers, numeric
arrays, strings and plain containers keep their exact types without pickle. Any other value is
pickled on its own.
"""
import pickle

from shmvec.errors import TransportError

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_CheckExact
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.buffer cimport PyBUF_READ
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_CheckExact, PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from shmvec.native.arrays cimport MAX_AXES, PyArray_Scalar, is_number, new_array
from shmvec.native.copies cimport copy_array

cnp.import_array()

cdef enum:
    MAX_DEPTH = 64
    MAX_BYTES = 0x7fff_fff8

cdef tuple DTYPES = tuple([
    cnp.PyArray_DescrFromType(number) if is_number(number) else None
    for number in range(cnp.NPY_FLOAT16 + 1)])
cdef dict SCALAR_DTYPES = {dtype.type: dtype for dtype in DTYPES if dtype is not None}


class Unsendable(Exception):
    """Raised for a value that cannot be put in a message.

    Each dict that the exception passes through adds its key, so that the error can name the value.
    """

    def __init__(self, reason):
        self.reason = reason
        self.keys = ""

    def at(self, path):
        return TransportError(f"{path}{self.keys} {self.reason}")


@cython.final
cdef class MessageWriter:
    """Builds a message, cell by cell. `dumps` pickles the values that have no tag of their own.

    The message is written in the memory given to `begin`, and moves to the heap if it outgrows it.
    """

    def __init__(self, dumps):
        self.dumps = dumps

    def __dealloc__(self):
        if self.overflowed:
            PyMem_Free(self.start)

    cdef int grow(self, Py_ssize_t size) except -1:
        if size > MAX_BYTES:
            raise Unsendable(f"makes a message of {size} bytes; the limit is 2 GiB")
        cdef Py_ssize_t used = self.size, capacity = min(2 * size, MAX_BYTES)
        cdef char* heap = <char*>PyMem_Malloc(capacity)
        if heap == NULL:
            raise MemoryError()
        if used:
            memcpy(heap, self.start, used)
        self.begin(heap, capacity)
        self.size = used
        self.overflowed = True
        return 0

    cdef char* add_array(self, int type_num, int ndim, const cnp.npy_intp* shape,
                         Py_ssize_t nbytes) except NULL:
        cdef cnp.npy_intp* axes = <cnp.npy_intp*>self.add(
            NDARRAY, type_num, ndim, ndim * sizeof(cnp.npy_intp) + nbytes)
        cdef int axis
        for axis in range(ndim):
            axes[axis] = shape[axis]
        return <char*>(axes + ndim)

    cdef int put(self, value, str path) except -1:
        try:
            return put_value(self, value, 0, False)
        except Unsendable as problem:
            raise problem.at(path) from problem.__cause__

    cdef int put_entries(self, info, str path) except -1:
        """Adds an info's keys and values to an open dict."""
        if not isinstance(info, dict):
            raise TransportError(f"{path} is a {type(info).__name__}, expected a dict")
        if not info:
            return 0
        try:
            return put_items(self, info, 0, True)
        except Unsendable as problem:
            raise problem.at(path) from problem.__cause__


def needs_pickle(value):
    """Whether any part of `value` would be pickled if it were in an info."""
    pickled = []
    put_value(MessageWriter(lambda part: pickled.append(part) or b""), value, 0, True)
    return bool(pickled)


cdef int put_value(MessageWriter writer, value, int depth, bint in_info) except -1:
    """Appends `value` to the message.

    With `in_info`, a subclass of dict is written as a plain dict instead of being pickled, because
    Gymnasium treats every kind of dict in an info alike.
    """
    cdef cnp.ndarray array
    cdef cnp.dtype dtype
    cdef const char* text
    cdef int64_t integer
    cdef Py_ssize_t size, opened
    cdef int overflow
    if PyUnicode_CheckExact(value):
        try:
            text = PyUnicode_AsUTF8AndSize(value, &size)
        except UnicodeEncodeError:
            return put_pickled(writer, value)
        memcpy(writer.add(STRING, 0, 0, size), text, size)
    elif PyFloat_CheckExact(value):
        (<double*>writer.add(NUMBER, cnp.NPY_FLOAT64, 0, 8))[0] = PyFloat_AS_DOUBLE(value)
    elif PyLong_CheckExact(value):
        integer = PyLong_AsLongLongAndOverflow(value, &overflow)
        if overflow:
            return put_pickled(writer, value)
        (<int64_t*>writer.add(NUMBER, cnp.NPY_INT64, 0, 8))[0] = integer
    elif value is True or value is False:
        writer.add(NUMBER, cnp.NPY_BOOL, 0, 1)[0] = value is True
    elif value is None:
        writer.add(NONE, 0, 0, 0)
    elif cnp.PyArray_CheckExact(value):
        array = <cnp.ndarray>value
        if not (is_number(cnp.PyArray_TYPE(array)) and cnp.PyArray_ISNOTSWAPPED(array)
                and cnp.PyArray_NDIM(array) < MAX_AXES):
            return put_pickled(writer, value)
        copy_array(writer.add_array(cnp.PyArray_TYPE(array), cnp.PyArray_NDIM(array),
                                    cnp.PyArray_DIMS(array), cnp.PyArray_NBYTES(array)),
                   array, False)
    elif (dtype := <cnp.dtype>SCALAR_DTYPES.get(type(value))) is not None:
        cnp.PyArray_ScalarAsCtype(value, writer.add(SCALAR, dtype.type_num, 0, dtype.itemsize))
    elif depth == MAX_DEPTH:
        raise Unsendable(f"is nested more than {MAX_DEPTH} levels deep")
    elif type(value) is dict or (in_info and isinstance(value, dict)):
        opened = writer.open(DICT_OF)
        put_items(writer, value, depth + 1, in_info)
        writer.close(opened)
    elif type(value) is tuple or (type(value) is list and is_flat(value)):
        opened = writer.open(TUPLE_OF if type(value) is tuple else LIST_OF)
        for item in value:
            put_value(writer, item, depth + 1, False)
        writer.close(opened)
    else:
        put_pickled(writer, value)
    return 0


cdef bint is_flat(items) except -1:
    """Whether a list holds no tuple, list or dict.

    A list that does hold one is left to pickle, which is quick at that and copes with cycles.
    """
    for item in items:
        if isinstance(item, (tuple, list, dict)):
            return False
    return True


cdef int put_items(MessageWriter writer, mapping, int depth, bint in_info) except -1:
    cdef dict items = mapping if type(mapping) is dict else dict(mapping.items())
    for key, value in items.items():
        try:
            put_value(writer, key, depth + 1, False)
            put_value(writer, value, depth, in_info)
        except Unsendable as problem:
            problem.keys = f"[{key!r}]{problem.keys}"
            raise
    return 0


cdef int put_pickled(MessageWriter writer, value) except -1:
    cdef bytes data
    try:
        data = writer.dumps(value)
    except Exception as error:
        raise Unsendable(f"cannot be pickled: {error}") from error
    memcpy(writer.add(PICKLED, 0, 0, len(data)), PyBytes_AS_STRING(data), len(data))
    return 0


cdef cnp.dtype dtype_of(const Cell* cell):
    return <cnp.dtype>DTYPES[cell.type_num]


cdef unpack(const Cell* cell):
    """Returns the cell's value as a Python object, which shares no memory with the message."""
    cdef char* body = body_of(cell)
    cdef const Cell* item = cell + 1
    cdef cnp.ndarray array
    cdef Py_ssize_t axes
    cdef dict entries
    cdef list items
    if cell.tag == SCALAR:
        return PyArray_Scalar(body, dtype_of(cell), NULL)
    if cell.tag == NDARRAY:
        axes = cell.ndim * sizeof(cnp.npy_intp)
        array = new_array(dtype_of(cell), cell.ndim, <cnp.npy_intp*>body)
        memcpy(cnp.PyArray_DATA(array), body + axes, cell.size - axes)
        return array
    if cell.tag == NUMBER:
        if cell.type_num == cnp.NPY_FLOAT64:
            return (<double*>body)[0]
        if cell.type_num == cnp.NPY_BOOL:
            return body[0] != 0
        return (<int64_t*>body)[0]
    if cell.tag == STRING:
        return PyUnicode_DecodeUTF8(body, cell.size, NULL)
    if cell.tag == NONE:
        return None
    if cell.tag == PICKLED:
        return pickle.loads(PyMemoryView_FromMemory(body, cell.size, PyBUF_READ))
    if cell.tag == DICT_OF:
        entries = {}
        while item != after(cell):
            entries[unpack(item)] = unpack(after(item))
            item = after(after(item))
        return entries
    items = []
    while item != after(cell):
        items.append(unpack(item))
        item = after(item)
    return tuple(items) if cell.tag == TUPLE_OF else items
