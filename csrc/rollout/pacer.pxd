cdef enum:
    SAMPLES = 3  # how many samples of each measure are kept, the latest first


cdef class Pacer:
    cdef Py_ssize_t envs, workers, cpus
    cdef bint may_split  # a batch may be split, so that one half steps while the policy runs
    cdef bint uneven     # envs take different numbers of steps, as in an evaluation
    cdef Py_ssize_t calls_made
    cdef double calls[<int>SAMPLES]   # how long the policy took, in seconds
    cdef double rounds[<int>SAMPLES]  # how long the envs took to answer a whole batch
    cdef double extras[<int>SAMPLES]  # what a second call adds, as a share of one on a whole batch
    cdef bint computes                # the policy keeps a CPU busy
    cdef int probes                   # whole batches still to be timed in this rollout
    cdef bint will_split              # the batch after the probes is split, to time a call on half
    cdef readonly bint overlaps

    cdef void begin(self) noexcept
    cdef Py_ssize_t portion(self, Py_ssize_t ready) noexcept
    cdef call(self, policy, observations, rows)
    cdef int wait(self, engine, list sent, Py_ssize_t active, double longest) except -1
