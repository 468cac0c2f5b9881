from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t

from shmvec.native.actions cimport ActionSplitter
from shmvec.native.message cimport MessageWriter
from shmvec.native.queues cimport CommandQueues
from shmvec.native.replies cimport ReplyReader
from shmvec.native.totals cimport Totals
from shmvec.native.worker_loop cimport Autoreset, WorkerLoop


#   IDLE --send--> BUSY --reply--> READY --take or cancel--> IDLE
#                   | \---error or death--> FAILED --recover--> BUSY or IDLE
#                    \--cancel--> CANCELLED --reply or death--> IDLE
cdef enum State:
    IDLE, BUSY, READY, FAILED, CANCELLED, STATES

cdef struct EnvRecord:
    uint8_t state
    uint8_t op
    uint8_t ended      # its episode
    uint8_t broken     # a step or reset of it has failed or was dropped, and no reset has followed
    uint8_t has_plan   # its command carries a restart plan
    uint8_t backup     # the slot with its last good observation; 0 if there is none
    uint32_t failures  # so far, which tells one from the next
    uint32_t resets    # that have been taken
    int32_t worker
    int32_t previous, next  # in the list of READY envs, which is in order of arrival


cdef class EnvTable:
    cdef Py_ssize_t envs
    cdef EnvRecord* records  # one more than there are envs: the head of the READY list
    cdef Py_ssize_t counts[<int>STATES]

    # By env.
    cdef dict commands  # unless it is a row of `send_steps`
    cdef dict delayed   # when a BUSY env's command goes into the queue
    cdef dict plans     # to go with each command until one has carried it out
    cdef dict reports   # why it FAILED
    cdef readonly dict replays  # by key: the calls that a new env must be given again
    cdef readonly Totals totals

    cdef str closed_because
    cdef CommandQueues queues  # None once closed, like the next two
    cdef ReplyReader reader
    cdef WorkerLoop local      # the worker that runs in this process, if any
    cdef MessageWriter writer
    cdef ActionSplitter splitter
    cdef Autoreset autoreset
    cdef bint lockstep, keep_backups
    cdef int slot
    cdef int64_t next_check
