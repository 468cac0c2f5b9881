"""The loop under a rollout and under an evaluation: it gives the envs that are ready to the policy.

The loop only decides when the policy is called, and on which envs. A subclass knows what a reply
means, and what becomes of the actions.
"""
from libc.stdint cimport int64_t

from shmvec.native.pacer cimport Pacer
from shmvec.native.rows cimport Rows
from shmvec.native.wait cimport now_ns

cdef double REPORT_SECONDS = 1  # how often a listener is called
cdef double FOREVER = 1e9


cdef class Schedule:
    """The loop. A subclass has `collect` and `act`, and keeps three attributes current.

    `queue` lists the envs that await an action. `active` counts the envs that have actions to
    come, and `unfinished` the results that are still needed.
    """

    def __init__(self, engine, Py_ssize_t envs):
        self.engine, self.queue = engine, []
        self.envs = self.active = self.unfinished = envs

    cpdef int run(self, Pacer pacer, Py_ssize_t batch_size, bint in_rounds=False,
                  listener=None) except -1:
        """Returns when nothing is unfinished. With a `batch_size` of 0, the batches adapt.

        `in_rounds` waits for all envs each time, so that the batches do not depend on timing.
        `listener` is None, or is called with this object every second.
        """
        cdef double longest = FOREVER if listener is None else REPORT_SECONDS
        cdef int64_t reported = now_ns()
        cdef Py_ssize_t wanted
        cdef list chosen, everyone = list(range(self.envs))
        cdef list sent = None  # the envs that have been sent actions since the last wait
        self.pacer = pacer
        pacer.begin()
        while True:
            self.collect()
            if not self.unfinished:
                return 0
            if listener is not None and now_ns() - reported > 1e9 * REPORT_SECONDS:
                listener(self)
                reported = now_ns()
            wanted = min(batch_size, self.active) if batch_size else pacer.portion(len(self.queue))
            if 0 < wanted <= len(self.queue):
                chosen = everyone if wanted == self.envs else sorted(self.queue[:wanted])
                del self.queue[:wanted]
                self.act(chosen)
                sent = sent + chosen if sent else chosen
                if self.queue and not batch_size:
                    continue
            if in_rounds or not self.active:
                self.engine.wait(self.unfinished, longest)
            elif batch_size:
                wanted = max(0, min(batch_size, self.active) - len(self.queue))
                self.wait_for_rows(min(wanted, self.unfinished), longest)
            else:
                pacer.wait(self.engine, sent, self.active, longest)
            sent = None

    cpdef int collect(self) except -1:
        """Deals with the outcomes that have come, and queues the envs that await an action."""
        raise NotImplementedError

    cpdef int act(self, list envs) except -1:
        """Gets the actions of `envs` with `ask`, and sends them."""
        raise NotImplementedError

    cpdef ask(self, policy, observations, Rows rows):
        """Calls the policy, and times it."""
        return self.pacer.call(policy, observations, rows)

    cpdef int wait_for_rows(self, Py_ssize_t count, double longest) except -1:
        """Waits for the `count` rows that a batch still lacks. It may return before they come."""
        self.engine.wait(count, longest)
        return 0
