/* Times an env's calls for less than the cheapest step can feel.
 *
 * Reading the clock twice takes some 50 ns, which is under 2% of FAIR_CALL_NS. So each timed call
 * spends that much credit and earns its own length, and calls are timed while credit lasts. An env
 * whose calls are that long on average, by rare stalls too, is always timed. A quicker one runs out
 * and is sampled, until a sample is long.
 */
#ifndef SHMVEC_STOPWATCH_H
#define SHMVEC_STOPWATCH_H

#include "host.h"

#define FAIR_CALL_NS 3000
#define FIRST_CREDIT_NS (10000 * FAIR_CALL_NS)
#define MAX_CREDIT_NS 1000000000
#define UNTIMED_CALLS 60 /* between two samples; their period is a prime, unlike most envs' own */

/* All zeros is a valid state. */
typedef struct {
    int64_t started;
    int64_t credit; /* less FIRST_CREDIT_NS */
    int untimed;    /* calls until the next sample */
    float sample;   /* the seconds that stand for each of them */
} stopwatch_t;

static inline void stopwatch_start(stopwatch_t *watch) {
    if (!watch->untimed) watch->started = now_ns();
}

/* The seconds since the start. */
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
