cimport cython
from libc.stdint cimport int64_t

from shmvec.native.control_block cimport NOT_CALLED, Mailbox


cdef struct EnvTotals:
    int64_t steps, episodes, resets, restarts
    double step_seconds, reset_seconds


@cython.final
cdef class Totals:
    cdef object array
    cdef EnvTotals* envs

    cdef inline void add(self, Py_ssize_t env, const Mailbox* reply) noexcept:
        cdef EnvTotals* totals = self.envs + env
        if reply.step_seconds != NOT_CALLED:
            totals.steps += 1
            totals.episodes += reply.endings + (reply.terminated | reply.truncated)
            totals.step_seconds += reply.step_seconds
        if reply.reset_seconds != NOT_CALLED:
            totals.resets += 1
            totals.reset_seconds += reply.reset_seconds
