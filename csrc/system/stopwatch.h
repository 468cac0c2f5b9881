/* Times an env's calls for less than the cheapest step can feel.
 *
 * The exact clock takes some 25 ns to read, twice for each step. The coarse one takes a few, and
 * moves only at the kernel's ticks, 1 to 10 ms apart. Adding up its differences is a sample without
 * bias: a call is charged a whole tick as often as its length is a share of one. So calls are timed
 * exactly until many in a row were short, and again as soon as one seems long.
 */
#ifndef SHMVEC_STOPWATCH_H
#define SHMVEC_STOPWATCH_H

#include <stdint.h>
#include <time.h>

#ifndef CLOCK_MONOTONIC_COARSE
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif

#define SHORT_CALL_NS 3000
#define SHORT_CALLS 512

/* All zeros is a valid state. */
typedef struct {
    int64_t started;
    int short_calls; /* in a row, up to SHORT_CALLS */
} stopwatch_t;

static inline int64_t stopwatch_now(const stopwatch_t *watch) {
    struct timespec now;
    clock_gettime(watch->short_calls < SHORT_CALLS ? CLOCK_MONOTONIC : CLOCK_MONOTONIC_COARSE, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline void stopwatch_start(stopwatch_t *watch) { watch->started = stopwatch_now(watch); }

/* The seconds since the start. */
static inline float stopwatch_stop(stopwatch_t *watch) {
    int64_t elapsed = stopwatch_now(watch) - watch->started;
    if (elapsed > SHORT_CALL_NS) watch->short_calls = 0;
    else watch->short_calls += watch->short_calls < SHORT_CALLS;
    return elapsed * 1e-9f;
}

#endif
