from shmvec.native.message cimport Cell


# Gymnasium's batched infos from one packed dict per row. A row without one is NULL.
cdef dict merge_infos(const Cell** infos, Py_ssize_t count, const Py_ssize_t* envs, str path)
