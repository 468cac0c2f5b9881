"""Decides how long a Schedule waits for more rows before it calls the policy.

Each call of the policy has a fixed cost, so more calls pay only where they fill idle time. There
are two paces.

Together. The pacer waits for all the envs that the last call served, but not much longer than they
usually take. An env that is resetting then misses some calls, and joins in again when it is back.

Overlapping. The policy is called once half of the envs are ready, and the other half steps
meanwhile. Each round of steps then needs two calls.

Which is faster depends on the policy, the envs and the CPUs in ways that are hard to foresee. So
the pacer times *stretches* of a few rounds, and now and then runs one at the other pace as a trial.
The more that pace has lost by, the rarer are its trials.

In an evaluation the work is `uneven`: a fast env goes on to the next trial, whose task may be much
slower. There, an env waits for the others no longer than a few calls of the policy take.
"""
cimport cython
from libc.math cimport fabs, log

from shmvec.native.wait cimport now_ns

cdef double SLACK = 2         # an env is late once it has taken this many times the usual time
cdef double JITTER = 200e-6   # seconds by which the scheduler may delay any worker
cdef double UNKNOWN = 1e9
# With uneven work, a ready env waits for the others as long as this many calls of the policy take.
# So the calls that are made without waiting for all envs take at most a fifth of the time.
cdef double PATIENT_CALLS = 4

cdef enum:
    ROUNDS_IN_STRETCH = 6
    REMEMBERED_TRIALS = 4
    STRETCHES_PER_LOSS = 400  # a pace that loses 10% is tried once in 40 stretches

cdef double STRETCH_SECONDS = 0.01  # at least, since the scheduler takes milliseconds to adapt
cdef double LEAST_ADVANTAGE = 0.08  # below this, the whole batches of going together are preferred
cdef double MOST_ADVANTAGE = 0.5    # of one trial, since a slow reset may have fallen into it


@cython.final
cdef class Pacer:
    """Times the policy and the envs, and chooses the pace from those times.

    `may_split` is False if the caller steps envs itself, and so cannot overlap with them. `rows` is
    the number of rows of all envs, if those are batched.
    """

    def __init__(self, envs, may_split, uneven=False, rows=None):
        self.round = rows or envs
        self.envs, self.may_split, self.uneven = envs, may_split and envs > 1, uneven
        self.is_settling, self.stretches_to_trial = True, 1
        for i in range(<int>SAMPLES):
            self.calls[i] = self.rounds[i] = UNKNOWN

    cdef void begin(self) noexcept:
        """Starts the clock. A stretch goes on from one rollout to the next."""
        self.mark = seconds()

    cdef Py_ssize_t portion(self, Py_ssize_t ready) noexcept:
        """How many of the ready envs the next call gets."""
        return (ready + 1) // 2 if self.overlaps and 4 * ready > 3 * self.envs else ready

    cdef call(self, policy, observations, rows):
        cdef double start = seconds()
        self.elapsed, self.mark = self.elapsed + start - self.mark, start
        if self.is_settling and self.rows >= self.round and self.elapsed > STRETCH_SECONDS / 2:
            self.is_settling, self.rows, self.elapsed = False, 0, 0
        elif self.rows >= ROUNDS_IN_STRETCH * self.round and self.elapsed > STRETCH_SECONDS:
            end_stretch(self)
        self.rows += len(rows)
        actions = policy(observations, rows)
        note(self.calls, seconds() - start)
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
            patience = max(call / 4, min(call, batch / 2 - call)) + JITTER
            if engine.wait(1, longest):
                engine.wait((active + 1) // 2, min(patience, longest))
        else:
            if self.uneven:
                engine.wait(1, longest)
                patience = PATIENT_CALLS * call + JITTER
            else:
                if batch == UNKNOWN:
                    engine.wait((len(sent) + 1) // 2, longest)
                    batch = seconds() - start
                patience = start + SLACK * batch + call + JITTER - seconds()
            awaited = None if len(sent) == self.envs else sent  # all envs are quicker to count
            if not engine.wait(awaited, max(0, min(patience, longest))):
                engine.wait(1, longest)
            if 2 * len(sent) > self.envs or usual(self.rounds) == UNKNOWN:
                note(self.rounds, (seconds() - start) * self.envs / max(len(sent), self.envs / 2.0))
        return 0


cdef void end_stretch(Pacer self) noexcept:
    """Compares a trial with the stretch before it, and chooses the pace for the next stretch."""
    cdef double gain, cost = max(self.elapsed / self.rows, 1e-9)
    cdef bint overlapped = self.overlaps
    if self.is_trial:
        gain = log(self.cost / cost if overlapped else cost / self.cost)
        gain = max(-MOST_ADVANTAGE, min(gain, MOST_ADVANTAGE))
        self.trials += self.trials < REMEMBERED_TRIALS
        self.advantage += (gain - self.advantage) / self.trials
        # Until several trials agree, the next comes sooner.
        self.stretches_to_trial = 3 + <int>(
            fabs(self.advantage) * (STRETCHES_PER_LOSS >> 2 * (REMEMBERED_TRIALS - self.trials)))
    self.stretches_to_trial -= 1
    self.is_trial = self.may_split and self.stretches_to_trial == 0
    self.overlaps = (self.advantage > LEAST_ADVANTAGE) != self.is_trial
    self.cost, self.elapsed, self.rows = cost, 0, 0
    self.is_settling = self.overlaps != overlapped


cdef inline double seconds() noexcept:
    return now_ns() * 1e-9


cdef inline void note(double* samples, double sample) noexcept:
    samples[2], samples[1], samples[0] = samples[1], samples[0], sample


cdef inline double usual(const double* samples) noexcept:
    """Returns the least sample, since a reset, a compilation or another program only adds time."""
    return min(samples[0], samples[1], samples[2])
