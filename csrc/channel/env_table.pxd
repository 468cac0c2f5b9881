from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t

from shmvec.native.actions cimport ActionSplitter
from shmvec.native.areas cimport AreaLease, AreaPool
from shmvec.native.codec cimport Codec
from shmvec.native.message cimport MessageWriter
from shmvec.native.queues cimport CommandQueues
from shmvec.native.replies cimport ReplyReader
from shmvec.native.totals cimport Totals
from shmvec.native.worker_loop cimport WorkerLoop


#   IDLE --send--> BUSY --reply--> READY --take or cancel--> IDLE
#                   | |
#                   |  \--error--> FAILED --settle--> BUSY again, or GIVEN_UP --take--> IDLE
#                    \---cancel--> CANCELLED --reply or death--> IDLE
#
# When a worker dies, its envs are settled straight from BUSY, without passing through FAILED.
# An env that is READY or GIVEN_UP has an outcome, which is waiting to be taken.
cdef enum State:
    IDLE, BUSY, READY, FAILED, GIVEN_UP, CANCELLED, STATES

# How far an env's episode has got.
cdef enum Age:
    NEVER_RESET, AT_START, UNDER_WAY

cdef struct EnvRecord:
    uint8_t state
    uint8_t op
    uint8_t ended       # the env's episode has ended
    uint8_t broken      # a step or reset of it has failed or was dropped, and no reset has followed
    uint8_t restarting  # it has been restarted, and not been reset since
    # The env's worker died, and the env cannot go on. Its steps fail until it is reset. Unless it
    # is `restarting`, all its other commands fail too.
    uint8_t refused
    uint8_t age
    uint8_t in_area     # its command's observation goes into the rollout
    uint8_t has_plan    # its command carries a plan
    uint8_t backup      # the slot with its last good observation; 0 if there is none
    uint32_t row        # the row that its command's observation goes into
    int32_t worker
    int32_t previous, next  # in the list of READY envs, which is in order of arrival

# What the table remembers of an env's failures. This is kept out of EnvRecord, which every step
# touches.
cdef struct History:
    uint32_t charges        # all the failures that have counted against the env
    uint32_t failed_steps   # how many of its steps have failed in a row
    uint32_t failed_resets  # how many of its resets have failed in a row
    uint32_t seeds          # how many new seeds it has needed
    uint8_t needs_seed      # its next reset needs a new seed
    uint8_t needs_recipe    # its worker has yet to hear that it must be built anew
    int64_t not_before      # the earliest time for its next reset


cdef class EnvTable:
    cdef Py_ssize_t envs
    cdef EnvRecord* records  # one for each env, then one as the head of the READY list
    cdef History* histories
    cdef Py_ssize_t counts[<int>STATES]

    # These dicts are by env. An entry lasts as long as the env's command.
    cdef dict commands   # the Command that `send` was given; `step` makes no entry
    cdef dict held       # for a BUSY env whose command is held back: the time to hand it over
    cdef dict reports    # why a FAILED env has failed: see `report_of`
    cdef dict endings    # the packed last step of an episode, whose reset has failed
    cdef dict news       # the cause of the restart that its reply reports
    cdef dict errors     # the Outcome of a GIVEN_UP env, in order of arrival

    # These dicts are also by env, but their entries outlast a command.
    cdef dict causes     # the cause of a restart that no reply has reported yet
    cdef dict unheard    # the error of a command that was dropped, until it has been logged
    cdef dict refusals   # the class and the arguments of a refused command's error
    cdef dict sent_seeds  # the entry of `seeds` that went with its last plan
    cdef readonly dict seeds    # [the seed for its next reset], until a reset with it succeeds
    cdef readonly dict replays  # {replay key: call}, for the calls that a rebuilt env gets again
    cdef readonly Totals totals

    cdef str closed_because
    cdef CommandQueues queues  # None once closed, like the next three
    cdef ReplyReader reader
    cdef WorkerLoop local      # the worker that runs in this process, if any
    cdef public object recovery
    cdef AreaPool areas
    cdef Codec area_codec      # for the area of the rollout that is under way, or None
    cdef MessageWriter writer
    cdef ActionSplitter splitter
    cdef object autoreset
    cdef bint lockstep, keep_backups, steps_on
    cdef int slot
    cdef int64_t next_check

    # For a rollout.
    cdef AreaLease begin_rollout(self, Codec codec)
    cdef ReplyReader open_reader(self)
    cdef int finish(self, Py_ssize_t env) except -1
    cdef int end_rollout(self) except -1
