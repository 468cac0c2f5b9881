cimport numpy as cnp

from shmvec.native.codec cimport Codec
from shmvec.native.env_table cimport EnvTable
from shmvec.native.info_store cimport InfoStore
from shmvec.native.memory cimport Memory


cdef class Columns:
    cdef Py_ssize_t envs, steps
    cdef bint is_padded  # whether many cells may stay unused
    cdef readonly cnp.ndarray done  # by env: how many of its entries are stored
    cdef readonly cnp.ndarray sent  # by env: how many steps it may have been sent
    # By observation.
    cdef Codec codec
    cdef Memory memory
    cdef dict packed  # its leaves that have no column, if the space has any
    cdef readonly InfoStore infos
    cdef readonly cnp.ndarray starts
    # By cell.
    cdef list action_leaves
    cdef readonly list actions  # a column for each leaf
    cdef readonly dict extras
    cdef dict given  # by an action's leaf or an extra's name: the dtype that the policy gave last
    cdef readonly cnp.ndarray rewards, terminations, truncations, lost, valid

    cdef read_observations(self, const Py_ssize_t* places, Py_ssize_t count)
    cdef int store_actions(self, cnp.ndarray cells, list leaves) except -1
    cpdef int take_reply(self, EnvTable table, Py_ssize_t row) except -1
    cdef int copy_first_results(self, Columns source, Py_ssize_t first, Py_ssize_t stop) except -1
    cdef int continue_from(self, Columns source, cnp.ndarray steps) except -1
