cdef enum:
    SAMPLES = 3  # how many samples of each measure are kept, the latest first


cdef class Pacer:
    cdef Py_ssize_t envs
    cdef Py_ssize_t round  # the rows in one step of all envs
    cdef bint may_split  # a batch may be split, so that one half steps while the policy runs
    cdef bint uneven     # envs take different numbers of steps, as in an evaluation
    cdef double calls[<int>SAMPLES]   # how long the policy took, in seconds
    cdef double rounds[<int>SAMPLES]  # how long the envs took to answer a whole batch
    cdef readonly bint overlaps

    # For choosing the pace.
    cdef double mark       # when the time was last added to `elapsed`
    cdef double elapsed    # the seconds of the present stretch
    cdef Py_ssize_t rows   # its rows
    cdef bint is_settling  # the pace has just changed, and the next stretch has yet to begin
    cdef double cost       # the seconds for a row, in the stretch before
    cdef bint is_trial     # the present stretch has the pace that has been the slower one
    cdef Py_ssize_t trials, stretches_to_trial
    cdef double advantage  # the log of how many times as fast overlapping has been

    cdef void begin(self) noexcept
    cdef Py_ssize_t portion(self, Py_ssize_t ready) noexcept
    cdef call(self, policy, observations, rows)
    cdef int wait(self, engine, list sent, Py_ssize_t active, double longest) except -1
