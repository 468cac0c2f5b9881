"""Decides how long a Schedule waits for more rows before it calls the policy.

Each call of the policy has a fixed cost, so more calls pay only where they fill idle time. There
are two paces. Every rollout starts with the first, in order to time the envs and the policy.

Together. The pacer waits for all the envs that the last call served, but not much longer than they
usually take. An env that is resetting then misses some calls, and joins in again when it is back.

Overlapping. The policy is called once half of the envs are ready, and the other half steps
meanwhile. Each round of steps then needs two calls. That pays if the second call costs less than
the envs take for a round.

There is an exception for a policy that computes on a CPU, while there are workers for all CPUs. Its
second call then takes a CPU from the envs, so it must cost well below the time for which the other
CPUs would idle. With only two CPUs, that lost as often as it gained, so there it is never tried.

In a rollout every env takes the same number of steps, so a fast env loses nothing by waiting for a
slow one. In an evaluation the work is `uneven`: a fast env goes on to the next trial. There, an env
waits for the others no longer than a few calls of the policy take. The pace is also chosen anew
from time to time, since the tasks change.
"""
from time import process_time

cimport cython

from shmvec.native.wait cimport now_ns

cdef double SLACK = 1.25      # a time must be this many times another to count as longer
cdef double JITTER = 200e-6   # seconds by which the scheduler may delay any worker
cdef double UNKNOWN = 1e9
# With uneven work, a ready env waits for the others as long as this many calls of the policy take.
# So the calls that are made without waiting for all envs take at most a fifth of the time.
cdef double PATIENT_CALLS = 4
cdef Py_ssize_t CALLS_PER_CHOICE = 64


@cython.final
cdef class Pacer:
    """Times the policy and the envs, and chooses the pace from those times.

    `may_split` is False if the caller steps envs itself, and so cannot overlap with them.
    """

    def __init__(self, envs, workers, cpus, may_split, uneven=False):
        self.envs, self.workers, self.cpus = envs, workers, cpus
        self.may_split, self.uneven = may_split, uneven
        for i in range(<int>SAMPLES):
            self.calls[i] = self.extras[i] = self.rounds[i] = UNKNOWN

    cdef void begin(self) noexcept:
        """Starts to choose the pace. The next `probes` calls go together, and are timed.

        If `will_split`, the call after those gets half of the ready envs, which shows what a second
        call costs.
        """
        self.overlaps, self.probes = False, SAMPLES
        self.will_split = self.may_split and self.envs > 1

    cdef Py_ssize_t portion(self, Py_ssize_t ready) noexcept:
        """How many of the ready envs the next call gets."""
        return (ready + 1) // 2 if self.will_split and not self.probes else ready

    cdef call(self, policy, observations, rows):
        cdef double used = process_time() if self.probes else 0, start = seconds()
        actions = policy(observations, rows)
        cdef double took = seconds() - start
        if self.probes:
            self.computes = process_time() - used > took / 2
            if self.probes == 1 and self.computes and self.workers >= self.cpus <= 2:
                self.will_split = False
        elif self.will_split:
            self.will_split, self.overlaps = False, overlapping_pays(self, took)
        note(self.calls, took)
        self.calls_made += 1
        if self.uneven and self.calls_made % CALLS_PER_CHOICE == 0:
            self.begin()
        return actions

    cdef int wait(self, engine, list sent, Py_ssize_t active, double longest) except -1:
        """Waits until the policy is worth calling again.

        `sent` lists the envs that have just been sent actions. `active` is the number of envs that
        will need more actions. `longest` limits each wait of the engine, in seconds.
        """
        cdef double start = seconds(), call = usual(self.calls), batch = usual(self.rounds)
        cdef double patience
        if not sent:
            engine.wait(1, longest)
        elif self.overlaps:
            # The wait must not be so long that the other half of the envs runs out of work before
            # this half has its actions.
            patience = max(call / 4, min(call, batch / 2 - call))
            if self.computes and self.envs > self.cpus:  # other envs keep the CPUs busy meanwhile
                patience = max(call, batch / 4)
            if engine.wait(1, longest):
                engine.wait((active + 1) // 2, min(patience, longest))
        else:
            if self.uneven:
                engine.wait(1, longest)
                patience = PATIENT_CALLS * call + JITTER
            else:
                if batch == UNKNOWN:
                    engine.wait((len(sent) + 1) // 2, longest)
                    batch = 2 * (seconds() - start)
                patience = start + SLACK * batch + call + JITTER - seconds()
            awaited = None if len(sent) == self.envs else sent  # all envs are quicker to count
            if not engine.wait(awaited, max(0, min(patience, longest))):
                engine.wait(1, longest)
            if 2 * len(sent) > self.envs or self.probes:
                note(self.rounds, (seconds() - start) * self.envs / max(len(sent), self.envs / 2.0))
                self.probes -= self.probes > 0
        return 0


cdef bint overlapping_pays(Pacer self, double half) noexcept:
    """Whether to overlap, given that the policy has just taken `half` seconds on half a batch."""
    cdef double whole = max(usual(self.calls), 1e-9)
    cdef double* extras = self.extras  # what two half calls cost beyond a whole one, as its share
    note(extras, 2 * half / whole - 1)
    if extras[1] == UNKNOWN:
        extras[1] = extras[2] = extras[0]
    # The median of the three.
    cdef double extra = max(min(extras[0], extras[1]), min(max(extras[0], extras[1]), extras[2]))
    if self.computes and self.workers >= self.cpus and extra > (self.cpus - 1) / 2.0:
        return False
    return SLACK * extra * whole < usual(self.rounds)


cdef inline double seconds() noexcept:
    return now_ns() * 1e-9


cdef inline void note(double* samples, double sample) noexcept:
    samples[2], samples[1], samples[0] = samples[1], samples[0], sample


cdef inline double usual(const double* samples) noexcept:
    """Returns the least sample, since a reset, a compilation or another program only adds time."""
    return min(samples[0], samples[1], samples[2])
