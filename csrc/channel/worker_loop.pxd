from libc.stdint cimport uint32_t

from shmvec.native.codec cimport Codec
from shmvec.native.control_block cimport AreaHeader, ControlBlock, QueueCounters
from shmvec.native.leaf cimport Leaf
from shmvec.native.memory cimport Memory
from shmvec.native.message cimport MessageWriter
from shmvec.native.placement cimport placement_t
from shmvec.native.process_table cimport ProcessRecord
from shmvec.native.slots cimport SlotRing
from shmvec.native.stopwatch cimport stopwatch_t
from shmvec.native.wait cimport patience_t


cpdef enum Autoreset:
    NEXT_STEP, SAME_STEP, DISABLED


cdef class Output:
    cdef Codec codec
    cdef SlotRing ring
    cdef object layout
    cdef AreaHeader area  # the area that `area_memory` and `area_codec` are for
    cdef Memory area_memory
    cdef Codec area_codec
    cdef dict areas       # the memory and codec of the latest few areas, by their header
    cdef Autoreset autoreset
    cdef Leaf reward  # None if rewards are scalars, or the envs are batched
    cdef dict spans   # by env: its Span; None for single envs
    cdef bint is_plain  # whether an observation is one row, with a column for each leaf
    cdef bint has_spares  # after an episode's last step, the row's other env does the autoreset
    cdef bint eager  # publish each reply at once, not just the last in the queue


cdef class EnvHolder:
    cdef public object env          # None until it is built, and once it is closed
    cdef public object observation  # the env's last observation, for REPEAT, as in a masked reset
    cdef public object info         # what came with it: a dict, or a packed one
    cdef public object prepared     # what a spare's reset has returned or raised, or None
    cdef public object follower     # a Forks that is told of each call, or None without snapshots
    cdef public bint is_new         # the env has yet to be reset
    cdef uint32_t* phase            # the worker's Phase; valid while the worker's loop lives
    cdef stopwatch_t steps, resets


cdef class WorkerLoop:
    cdef ControlBlock block
    cdef Py_ssize_t worker
    cdef QueueCounters* counters
    cdef uint32_t* stopping
    cdef ProcessRecord* record
    cdef Py_ssize_t first_env
    cdef tuple holders  # by env, from `first_env` on; None for the envs of other workers
    cdef Output output
    cdef object report
    cdef dict errors   # if `report` is None, each failed env's (exception, `in_env`, phase)
    cdef MessageWriter writer
    cdef list keep
    cdef bint in_env   # an exception now would be the env's own
    cdef bint closed
    cdef const unsigned* process  # points to a number that changes in a forked child
    cdef unsigned home            # that number in the process that made the loop
    cdef readonly Py_ssize_t current  # the env whose command is running, or -1
    cdef Py_ssize_t* running          # the same for `env_index`, on the thread that is draining
    cdef patience_t patience
    cdef placement_t placement

    cdef int drain(self) except -1
