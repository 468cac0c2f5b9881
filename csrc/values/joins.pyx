"""Joins the infos of batched envs, which are columns already, end to end.

A Stable-Baselines3 `VecEnv` has a dict for each row instead. Those travel under the key BY_ROW.
"""
import numpy as np

cimport numpy as cnp

from shmvec.native.infos cimport is_sparse

cnp.import_array()

BY_ROW = "shmvec.by_row"

cdef tuple NUMBERS = (int, float, np.number, np.bool_)


def join_lists(list infos, list sizes):
    """Returns a list with a dict for each row. `infos[i]` is for `sizes[i]` rows."""
    cdef list rows = []
    for info, size in zip(infos, sizes):
        rows += info.get(BY_ROW) or [{} for _ in range(size)]
    return rows


def join_infos(list infos, list sizes, bint all_masked=False, bint thrifty=False):
    """Returns Gymnasium's batched infos for all rows. `infos[i]` is for `sizes[i]` rows.

    A key that every batch has as a column without a mask, as ALE's keys are, gets none here either,
    unless `all_masked`. `thrifty` is as for `merge_infos`.
    """
    cdef Py_ssize_t size, total = 0
    cdef list parts = []
    for info, size in zip(infos, sizes):
        parts.append((slice(total, total + size), info, True))
        total += size
    return join_dicts(parts, total, all_masked, thrifty)


cdef dict join_dicts(list dicts, Py_ssize_t total, bint all_masked, bint thrifty):
    """Each of `dicts` is a *part*: a batch's rows, its value, and a mask of those that have it.

    A key without a mask of its own has that of its dict, as under `RecordEpisodeStatistics`.
    """
    cdef dict parts_by_key = {}, joined = {}, info
    cdef set masked = set()
    for rows, info, outer in dicts:
        for key in keys_of(info):
            own = info.get(f"_{key}")
            part = rows, info[key], outer if own is None else own
            parts_by_key.setdefault(key, []).append(part)
            if own is not None or not (type(info[key]) is dict or is_column(info[key], rows)):
                masked.add(key)
    for key, parts in parts_by_key.items():
        mask = np.zeros(total, bool)
        for rows, _, own in parts:
            mask[rows] = own
        if all([type(value) is dict for _, value, _ in parts]):
            joined[key] = join_dicts(parts, total, all_masked, thrifty)
        else:
            joined[key] = join_column(parts, mask, thrifty)
        if all_masked or key in masked or len(parts) < len(dicts):
            joined[f"_{key}"] = mask
    return joined


def split_info(dict info, Py_ssize_t size):
    """Returns a batch's info as a list with a dict for each of its `size` rows."""
    if BY_ROW in info:
        return list(info[BY_ROW])
    cdef list rows = [{} for _ in range(size)]
    for key in keys_of(info):
        column = as_column(info[key], slice(0, size), False)
        for row in np.flatnonzero(np.broadcast_to(info.get(f"_{key}", True), size)).tolist():
            rows[row][key] = column[row]
    return rows


cdef list keys_of(dict info):
    """The keys that are no masks."""
    cdef set masks = {f"_{key}" for key in info}
    return [key for key in info if key not in masks]


cdef inline bint is_sequence(value) noexcept:
    if isinstance(value, cnp.ndarray):
        return cnp.PyArray_NDIM(<cnp.ndarray>value) > 0
    return type(value) is list or type(value) is tuple


cdef inline bint is_column(value, slice rows) except -1:
    return is_sequence(value) and len(value) == rows.stop - rows.start


cdef as_column(value, slice rows, bint is_shared):
    """An array with an entry for each row. A value of the whole batch goes to each of its rows."""
    cdef Py_ssize_t size = rows.stop - rows.start
    if type(value) is dict:
        value = split_info(value, size)
    elif is_shared or not is_column(value, rows):
        value = [value[()] if isinstance(value, cnp.ndarray) and not value.ndim else value] * size
    elif isinstance(value, cnp.ndarray):
        return value
    if all([isinstance(each, NUMBERS) for each in value]):
        return np.array(value)
    return np.fromiter(value, object, size)


cdef join_column(list parts, mask, bint thrifty):
    """Columns whose rows differ in shape or in kind are joined as objects."""
    # If one batch's array has no entry for each row, another's has that length only by chance.
    cdef bint is_shared = any([is_sequence(value) and not is_column(value, rows)
                               for rows, value, _ in parts])
    cdef list columns = [as_column(value, rows, is_shared) for rows, value, _ in parts]
    cdef set forms = {(each.shape[1:], each.dtype.kind in "biufc" or each.dtype.kind)
                      for each in columns}
    dtype = np.result_type(*{each.dtype for each in columns}) if len(forms) == 1 else None
    if dtype is None or (thrifty and is_sparse(columns[0][:1].nbytes, mask.sum(), len(mask))):
        joined = np.full(len(mask), None)
        for (rows, _, _), column in zip(parts, columns):
            for row in np.flatnonzero(mask[rows]).tolist():
                joined[rows.start + row] = column[row].copy() if column.ndim > 1 else column[row]
        return joined
    shape = len(mask), *columns[0].shape[1:]
    joined = np.full(shape, None) if dtype == object else np.zeros(shape, dtype)
    for (rows, _, _), column in zip(parts, columns):
        joined[rows] = column
    return joined
