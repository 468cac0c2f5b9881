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
    cdef Codec area_codec    # for the area of the rollout that is under way, or None
    cdef MessageWriter writer
    cdef ActionSplitter splitter
    cdef object autoreset
    cdef bint lockstep, keep_backups, steps_on
    cdef int slot

    # For a rollout.
    cdef AreaLease begin_rollout(self, Codec codec)
    cdef ReplyReader open_reader(self)
    cdef int finish(self, Py_ssize_t env) except -1
    cdef int end_rollout(self) except -1
