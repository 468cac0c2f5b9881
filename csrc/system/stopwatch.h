/* Times an env's calls, at a cost that is negligible even for the cheapest step.
 *
 * Reading the clock twice takes some 50 ns, which is under 2% of FAIR_CALL_NS. So a stopwatch keeps
 * a credit: each timed call spends FAIR_CALL_NS, and earns its own length. Every call is timed
 * while the credit lasts.
 *
 * An env whose calls take at least FAIR_CALL_NS on average is therefore always timed, even if rare
 * stalls make up that average. A quicker env runs out of credit. Its calls are then only sampled,
 * until a long sample earns new credit.
 */
#ifndef SHMVEC_STOPWATCH_H
#define SHMVEC_STOPWATCH_H

#include "host.h"

#define FAIR_CALL_NS 3000
#define FIRST_CREDIT_NS (10000 * FAIR_CALL_NS)
#define MAX_CREDIT_NS 1000000000
/* The number of calls between two samples. So one call in 61 is timed. That is a prime, which makes
 * it unlikely to fall in step with a period of the env's own. */
#define UNTIMED_CALLS 60

/* All zeros is a valid state. */
typedef struct {
    int64_t started;
    int64_t credit; /* the credit minus FIRST_CREDIT_NS, so that it starts at 0 */
    int untimed;    /* calls until the next sample */
    float sample;   /* the last sample's seconds, which are reported for each untimed call */
} stopwatch_t;

static inline void stopwatch_start(stopwatch_t *watch) {
    if (!watch->untimed) watch->started = now_ns();
}

/* Returns the seconds since stopwatch_start, or the last sample's if this call was not timed. */
static inline float stopwatch_stop(stopwatch_t *watch) {
    if (watch->untimed) {
        watch->untimed--;
        return watch->sample;
    }
    int64_t elapsed = now_ns() - watch->started;
    watch->credit += elapsed - FAIR_CALL_NS;
    if (watch->credit > MAX_CREDIT_NS) watch->credit = MAX_CREDIT_NS;
    if (watch->credit < -FIRST_CREDIT_NS) {
        watch->credit = -FIRST_CREDIT_NS;
        watch->untimed = UNTIMED_CALLS;
        watch->sample = elapsed * 1e-9f;
    }
    return elapsed * 1e-9f;
}

#endif
