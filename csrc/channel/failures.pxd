from libc.stdint cimport int64_t

from shmvec.native.control_block cimport ControlBlock, Mailbox
from shmvec.native.records cimport EnvRecords
from shmvec.native.replies cimport Outcome
from shmvec.native.totals cimport Totals


cdef class History:
    cdef readonly int charges        # all the failures that have counted against the env
    cdef readonly int failed_steps   # how many of its steps have failed in a row
    cdef readonly int failed_resets  # how many of its resets have failed in a row
    cdef readonly int seeds_used     # how many new seeds its restarts have needed
    cdef readonly bint needs_new_seed
    cdef readonly bint needs_recipe  # its worker has yet to hear that it must be built anew
    cdef readonly dict replays       # by key: the calls that it gets again when it is rebuilt
    cdef int64_t not_before          # the earliest time for its next reset
    cdef str cause                   # of a restart that no reply has reported yet
    cdef tuple refusal               # the class and the arguments of a refused command's error
    cdef object sent_seed            # the entry of `seeds` that went with its last plan

    # These last only as long as the env's command.
    cdef object command  # the Command that `send` was given; a step from `step` has none
    cdef object report   # why it has failed: see `report_of`
    cdef bytes ending    # the packed last step of an episode, whose reset is still to come
    cdef readonly bint is_ending_lost  # that step stands in for one that has failed


cdef class EnvHistories(EnvRecords):
    cdef readonly list histories
    cdef readonly dict seeds  # by env: [the seed for its next reset], until such a reset succeeds
    cdef readonly Totals totals
    cdef dict held     # by env: the time at which to hand over a command that is held back
    cdef dict news     # by row: the cause of the restart that its reply reports
    cdef dict unheard  # by env: the error of a command that was dropped, until it is logged
    cdef int64_t next_check  # when a wait next has the recovery look for failures

    cpdef int resume(self, Py_ssize_t env, bint ended, bint at_start) except -1
    cdef int note_call(self, Py_ssize_t env) except -1
    cdef int note_plan(self, Py_ssize_t env, const Mailbox* mailbox) except -1
    cdef int note_error(self, ControlBlock block, Py_ssize_t env, report) except -1
    cdef bint save_ending(self, ControlBlock block, Py_ssize_t env) except -1
    cdef bint is_kept_back(self, Py_ssize_t env) except -1
    cdef int give_up(self, Py_ssize_t env, Outcome outcome) except -1
    cdef int release(self, ControlBlock block, Py_ssize_t env) except -1
    cdef int drop(self, list rows) except -1


cdef inline History history_of(EnvHistories self, Py_ssize_t env):
    return <History>self.histories[env]
