/* Waiting for another process: yielding, and sleeping on a futex, a pipe or an event.
 *
 * What a process waits for is a counter in shared memory, and only that counter says whether the
 * wait is over. A bell only ends a sleep early. Nobody holds a lock, so any process may die at any
 * instruction.
 *
 * A bell has 32 seats, which are the bits of a mask. A sleeper takes one or more seats, and a
 * ringer names the seats whose sleepers it wakes.
 *
 *     ringer                            sleeper
 *     store the counter                 take a seat in `sleepers`
 *     full fence                        full fence
 *     look at `sleepers`                look at the counter
 *
 * The fences make sure that at least one side sees the other's store. So a ringer that finds no
 * sleeper may skip the system call, and no wake-up is lost.
 */
#ifndef SHMVEC_WAIT_H
#define SHMVEC_WAIT_H

#include "host.h"

#define BELL_SEATS 32
#define ALL_SEATS 0xffffffffu

/* The part of a bell that lies in shared memory. All zeros is a valid state. */
typedef struct {
    uint32_t rings;    /* the futex word: it changes whenever sleepers are woken */
    uint32_t sleepers; /* one bit per seat; set by sleepers, cleared by whoever wakes them */
    int32_t missing;   /* a hint: how many more arrivals the sleeper needs */
    char padding[116];
} bell_words;

/* One process's handle on a bell. With `piped`, each seat sleeps on a pipe, or on an event. */
typedef struct {
    bell_words *words;
    int piped;
    int readers[BELL_SEATS];
    int writers[BELL_SEATS];
} bell_t;

/* What a waiter has learnt from its recent waits. All zeros is a valid state. */
typedef struct {
    int slow_waits; /* waits in a row that outlasted the yield window */
} patience_t;

/* Returns how many arrivals, such as replies, a wait still needs. Zero or less ends the wait. */
typedef int32_t (*lacking_fn)(void *);

/* Wakes whoever sleeps in `seats`, with one system call for all of them. */
static inline void bell_ring(bell_t *bell, uint32_t seats) {
    bell_words *words = bell->words;
    full_fence();
    if (!(load_ordered(&words->sleepers) & seats)) return;
    seats &= fetch_and_mask(&words->sleepers, ~seats);
    if (!seats) return;
    increment(&words->rings);
    if (!bell->piped)
        wake_word(&words->rings, seats);
    else
        for (; seats; seats &= seats - 1) send_hint(bell->writers[lowest_bit(seats)]);
}

/* Reports `count` arrivals to a bell with one sleeper, and rings only if the sleeper needs no more.
 * The sleeper may already have left an arrival out of `missing`. That arrival then counts twice,
 * which can wake the sleeper early, but never late. */
static inline void bell_arrive(bell_t *bell, int32_t count) {
    full_fence();
    if (load_ordered(&bell->words->sleepers) && add_and_fetch(&bell->words->missing, -count) <= 0)
        bell_ring(bell, ALL_SEATS);
}

/* Sleeps until the bell rings, a signal arrives or the deadline passes. `rings` is the futex word
 * as the sleeper read it before taking its seats, so a ring since then also ends the sleep. */
static inline void bell_sleep(bell_t *bell, uint32_t seats, uint32_t rings, int64_t deadline) {
    if (!bell->piped) { /* on a system without futexes nobody can end this sleep, so it is a nap */
        sleep_on_word(&bell->words->rings, rings, seats, deadline);
        return;
    }
    int readers[BELL_SEATS], count = 0;
    int64_t left = deadline - now_ns();
    for (; seats; seats &= seats - 1) readers[count++] = bell->readers[lowest_bit(seats)];
    if (left > 0) await_hints(readers, count, left);
}

#define YIELD_WINDOW_NS 400000

static inline int will_yield(const patience_t *patience) { return patience->slow_waits < 2; }

/* Yields the CPU repeatedly, for up to YIELD_WINDOW_NS, unless recent waits have outlasted that
 * window. Returns whether the wait is over. */
static inline int yield_until(lacking_fn lacking, void *context, patience_t *patience,
                              int64_t start) {
    if (!will_yield(patience)) return 0;
    do {
        yield_cpu();
        if (lacking(context) <= 0) return 1;
    } while (now_ns() - start < YIELD_WINDOW_NS);
    return 0;
}

/* Waits until `lacking(context)` is zero or less, and returns whether it is. This function sleeps
 * at most once, so it may return 0 before `timeout_ns` has passed. Whoever calls it then checks for
 * signals, and calls it again. */
static inline int bell_wait(bell_t *bell, uint32_t seats, lacking_fn lacking, void *context,
                            patience_t *patience, int64_t timeout_ns) {
    bell_words *words = bell->words;
    if (lacking(context) <= 0) return 1;
    if (timeout_ns <= 0) return 0;
    int64_t start = now_ns();
    if (!yield_until(lacking, context, patience, start)) {
        int32_t missing;
        while ((missing = lacking(context)) > 0) {
            uint32_t rings = load_ordered(&words->rings);
            store_ordered(&words->missing, missing);
            set_bits(&words->sleepers, seats);
            full_fence();
            if (lacking(context) != missing) continue;
            bell_sleep(bell, seats, rings, start + timeout_ns);
            break;
        }
    }
    int64_t waited = now_ns() - start;
    if (waited < YIELD_WINDOW_NS) patience->slow_waits = 0;
    else if (will_yield(patience)) patience->slow_waits += waited < timeout_ns ? 1 : 2;
    return lacking(context) <= 0;
}

#endif
