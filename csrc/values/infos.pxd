from shmvec.native.message cimport Cell


# Returns Gymnasium's batched infos, given each row's info as a cell of a message. `infos[row]` is
# NULL for a row without an info. `envs` has each row's env. `envs` and `path` are for errors.
cdef dict merge_infos(const Cell** infos, Py_ssize_t count, const Py_ssize_t* envs, str path,
                      bint thrifty)


cdef inline bint is_sparse(Py_ssize_t nbytes, Py_ssize_t present, Py_ssize_t count) noexcept:
    """Whether a value is too large and too rare to get room in each of `count` rows."""
    return nbytes >= 1024 and 4 * present < count
