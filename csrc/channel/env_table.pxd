from shmvec.native.actions cimport ActionSplitter
from shmvec.native.areas cimport AreaLease, AreaPool
from shmvec.native.codec cimport Codec
from shmvec.native.failures cimport EnvHistories
from shmvec.native.message cimport MessageWriter
from shmvec.native.replies cimport ReplyReader
from shmvec.native.worker_loop cimport WorkerLoop


cdef class EnvTable(EnvHistories):
    cdef ReplyReader reader  # None once closed, like the next two
    cdef WorkerLoop local    # the worker that runs in this process, if any
    cdef public object recovery
    cdef public object salvage  # None, or what `take` calls to raise an env's error
    cdef AreaPool areas
    cdef MessageWriter writer
    cdef ActionSplitter splitter
    cdef object autoreset
    cdef bint lockstep, keep_backups, steps_on
    cdef int slot

    cdef list send_steps(self, actions, list rows, list targets)
    cdef int send_commands(self, dict commands, list targets, list switched) except -1

    # For a rollout.
    cdef AreaLease begin_rollout(self, Codec codec)
    cdef list step_in_rollout(self, actions, list rows, list targets)
    cdef ReplyReader open_reader(self)
    cdef int finish(self, Py_ssize_t env) except -1
    cdef int end_rollout(self, carry) except -1
