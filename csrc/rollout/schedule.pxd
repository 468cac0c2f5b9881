from shmvec.native.pacer cimport Pacer
from shmvec.native.rows cimport Rows


cdef class Schedule:
    cdef readonly object engine
    cdef Py_ssize_t envs
    cdef Pacer pacer
    cdef readonly list queue           # the envs that await an action, longest first
    cdef public Py_ssize_t active      # how many envs have actions to come
    cdef public Py_ssize_t unfinished  # how many results are still needed

    cpdef int run(self, Pacer pacer, Py_ssize_t batch_size, bint in_rounds=*,
                  listener=*) except -1
    cpdef int collect(self) except -1
    cpdef int act(self, list envs) except -1
    cpdef ask(self, policy, observations, Rows rows)
    cpdef int wait_for_rows(self, Py_ssize_t count, double longest) except -1
