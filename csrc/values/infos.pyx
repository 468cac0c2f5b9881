"""Merges the envs' infos into Gymnasium's columns and masks, straight from their mailboxes."""
import pickle

import numpy as np

from shmvec.errors import TransportError, blame

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.string cimport memcmp, memcpy, memset

from shmvec.native.arrays cimport MAX_AXES, new_array
from shmvec.native.message cimport (DICT_OF, NDARRAY, NUMBER, SCALAR, STRING, Cell, MessageWriter,
                                    after, body_of, dtype_of, unpack)

cnp.import_array()

cdef cnp.dtype BOOL = np.dtype(np.bool_)

cdef enum:
    KEPT_KEYS = 256
    LONGEST_KEPT = 64

cdef list kept_texts = [b""] * KEPT_KEYS, kept_names = [("", "_")] * KEPT_KEYS


@cython.final
@cython.no_gc
@cython.freelist(32)
@cython.internal
cdef class Column:
    """One key of the infos, and the cell that holds each row's value for that key."""
    cdef object key, mask_key
    cdef const Cell* packed_key
    cdef const Cell* first
    cdef const Cell** cells  # NULL for a row without the key

    def __dealloc__(self):
        PyMem_Free(self.cells)


def merge_dicts(list infos):
    """Returns Gymnasium's batched infos, given a dict for each row."""
    cdef MessageWriter writer = MessageWriter(pickle.dumps)
    cdef Py_ssize_t row, count = len(infos)
    cdef cnp.ndarray rows = np.arange(count, dtype=np.intp), addresses = np.zeros(count, np.intp)
    cdef const Cell** cells = <const Cell**>cnp.PyArray_DATA(addresses)
    for info in infos:
        opened = writer.open(DICT_OF)
        writer.put_entries(info, "info")
        writer.close(opened)
    for row in range(count):
        cells[row] = after(cells[row - 1]) if row else <Cell*>writer.start
    return merge_infos(cells, count, <Py_ssize_t*>cnp.PyArray_DATA(rows), "info", False)


def set_unless(list infos, key, value, cnp.ndarray skipped):
    """Sets `key` in each row's info, except where `skipped` is true. Returns the skipped rows."""
    cdef list rows = [], flags = skipped.tolist()
    cdef Py_ssize_t row
    for row in range(min(len(infos), len(flags))):
        if flags[row]:
            rows.append(row)
        else:
            infos[row][key] = value
    return rows


cdef dict merge_infos(const Cell** infos, Py_ssize_t count, const Py_ssize_t* envs, str path,
                      bint thrifty):
    """With `thrifty`, a large value that few rows have goes into an array of objects.

    A numeric column would have room for it in every row.
    """
    cdef dict merged = {}
    cdef Column column
    cdef cnp.ndarray mask
    cdef Py_ssize_t row
    for column in find_columns(infos, count, merged):
        mask = new_array(BOOL, 1, <cnp.npy_intp*>&count)
        for row in range(count):
            cnp.PyArray_BYTES(mask)[row] = column.cells[row] != NULL
        del merged[column.key]  # the key is inserted anew, so that its mask comes right after it
        merged[column.key] = merge_column(column, count, envs, path, thrifty)
        merged[column.mask_key] = mask
    return merged


cdef list find_columns(const Cell** infos, Py_ssize_t count, dict by_key):
    cdef list columns = []
    cdef Column column
    cdef const Cell* key
    cdef Py_ssize_t row, position
    for row in range(count):
        if infos[row] == NULL:
            continue
        key = infos[row] + 1
        position = 0
        while key != after(infos[row]):
            # Envs nearly always give the same keys in the same order.
            if position < len(columns) and equal(
                    key, (<Column>columns[position]).packed_key, key.size):
                column = <Column>columns[position]
            else:
                name, mask_name = names_of(key)
                column = by_key.get(name)
                if column is None:
                    column = by_key[name] = new_column(name, mask_name, key, count)
                    columns.append(column)
            column.cells[row] = after(key)
            key = after(after(key))
            position += 1
    return columns


cdef tuple names_of(const Cell* key):
    """Returns an info's key, such as "x", and the key of its mask, "_x".

    Short strings are cached, which saves decoding and hashing them in every step.
    """
    cdef Py_ssize_t i, place = 0
    cdef bytes text = None
    if key.tag == STRING and key.size <= LONGEST_KEPT:
        for i in range(key.size):
            place = (31 * place + <unsigned char>body_of(key)[i]) % KEPT_KEYS
        text = <bytes>kept_texts[place]
        if len(text) == key.size and memcmp(<char*>text, body_of(key), key.size) == 0:
            return <tuple>kept_names[place]
    name = unpack(key)
    names = name, f"_{name}"
    if text is not None:
        kept_texts[place], kept_names[place] = body_of(key)[:key.size], names
    return names


cdef Column new_column(name, mask_name, const Cell* key, Py_ssize_t count):
    cdef Column column = Column.__new__(Column)
    column.key = name
    column.mask_key = mask_name
    column.packed_key = key
    column.first = after(key)
    column.cells = <const Cell**>PyMem_Calloc(count, sizeof(Cell*))
    if column.cells == NULL:
        raise MemoryError()
    return column


cdef inline bint equal(const Cell* a, const Cell* b, size_t body_bytes) noexcept:
    return memcmp(a, b, sizeof(Cell)) == 0 and (
        body_bytes == 0 or memcmp(a + 1, b + 1, body_bytes) == 0)


cdef merge_column(Column column, Py_ssize_t count, const Py_ssize_t* envs, str path, bint thrifty):
    cdef const Cell* first = column.first
    cdef Py_ssize_t row, present = 0, axes = first.ndim * sizeof(cnp.npy_intp)
    cdef bint opaque = column.key == "final_obs"
    cdef bint dicts = True, alike = True
    for row in range(count):
        if column.cells[row] != NULL:
            present += 1
            dicts &= column.cells[row].tag == DICT_OF
            alike &= equal(column.cells[row], first, axes)
    if dicts and not opaque:
        return merge_infos(column.cells, count, envs, f"{path}[{column.key!r}]", thrifty)
    opaque |= thrifty and is_sparse(first.size, present, count)
    if alike and not opaque and (first.tag == NUMBER or first.tag == NDARRAY or (
            first.tag == SCALAR and first.type_num != cnp.NPY_BOOL)):
        return stack_cells(column, count)
    cdef dict values = {}
    for row in range(count):
        if column.cells[row] != NULL:
            try:
                values[row] = unpack(column.cells[row])
            except Exception as error:
                message = f"env {envs[row]}: {path}[{column.key!r}] cannot be unpickled: {error}"
                raise blame(TransportError(message), envs[row]) from error
    stacked = None if opaque else stack_values(values, count)
    if stacked is None:
        stacked = np.full(count, None, object)
        for position, value in values.items():
            stacked[position] = value
    return stacked


cdef cnp.ndarray stack_cells(Column column, Py_ssize_t count):
    """Stacks cells of one dtype and shape into an array. A row without a cell gets zeros."""
    cdef const Cell* first = column.first
    cdef Py_ssize_t row, axes = first.ndim * sizeof(cnp.npy_intp), size = first.size - axes
    cdef cnp.npy_intp shape[MAX_AXES]
    shape[0] = count
    memcpy(shape + 1, body_of(first), axes)
    cdef cnp.ndarray stacked = new_array(dtype_of(first), first.ndim + 1, shape)
    cdef char* target = cnp.PyArray_BYTES(stacked)
    for row in range(count):
        if column.cells[row] == NULL:
            memset(target + row * size, 0, size)
        else:
            memcpy(target + row * size, body_of(column.cells[row]) + axes, size)
    return stacked


cdef stack_values(dict values, Py_ssize_t count):
    """Stacks {row: value} into an array, or returns None if no array holds every value exactly.

    The array has the first value's dtype, as in Gymnasium, unless that would change another value.
    """
    first = next(iter(values.values()))
    if not (type(first) in (bool, int, float) or isinstance(first, (np.number, np.ndarray))):
        return None
    if any([isinstance(value, np.ma.MaskedArray) for value in values.values()]):
        return None
    try:
        arrays = [np.asarray(value) for value in values.values()]
        widest = np.result_type(*{array.dtype for array in arrays})
    except Exception:  # ragged lists, or dtypes with nothing in common
        return None
    shape = arrays[0].shape
    if any([array.shape != shape for array in arrays]):
        return None
    if widest == object and not (isinstance(first, np.ndarray) and first.dtype == object):
        return None
    for dtype in (arrays[0].dtype, widest):
        if all([holds(dtype, array) for array in arrays]):
            stacked = np.zeros((count, *shape), dtype)
            for row, array in zip(values, arrays):
                stacked[row, ...] = array
            return stacked
    return None


cdef bint holds(dtype, array) except -1:
    if array.dtype == dtype or dtype == object:
        return True
    if array.dtype.kind not in "biuf" or dtype.kind not in "biufc":
        return array.dtype.kind == dtype.kind and np.can_cast(array.dtype, dtype)
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    # Python compares an integer with a float exactly. NumPy would round it first.
    return all([a == b or (a != a and b != b)
                for a, b in zip(array.ravel().tolist(), cast.ravel().tolist())])
