/* Waiting for another process: atomics, yielding, and sleeping on a futex or a pipe.
 *
 * What a process waits for is a counter in shared memory, and that counter is the truth. A bell
 * only ends a sleep early. Nobody holds a lock, so any process may die at any instruction.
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

#include <limits.h>
#include <poll.h>
#include <sched.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
/* From <linux/futex.h>, which musl does not come with. The kernel never changes them. */
#define FUTEX_WAIT_BITSET 9
#define FUTEX_WAKE_BITSET 10
#endif

#define BELL_SEATS 32
#define ALL_SEATS 0xffffffffu

/* The part of a bell that lies in shared memory. All zeros is a valid state. */
typedef struct {
    uint32_t rings;    /* the futex word: it changes whenever sleepers are woken */
    uint32_t sleepers; /* one bit per seat; set by sleepers, cleared by whoever wakes them */
    int32_t missing;   /* a hint: how many more arrivals the sleeper needs */
    char padding[116];
} bell_words;

/* One process's handle on a bell. With `piped`, each seat sleeps on a non-blocking pipe. */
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

/* Tells how many arrivals are still needed. Zero or less ends the wait. */
typedef int32_t (*lacking_fn)(void *);

static inline uint32_t load_acquire(const uint32_t *word) {
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

static inline void store_release(uint32_t *word, uint32_t value) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

static inline void increment(uint32_t *word) { __atomic_add_fetch(word, 1, __ATOMIC_SEQ_CST); }

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Wakes whoever sleeps in `seats`, with one system call for all of them. */
static inline void bell_ring(bell_t *bell, uint32_t seats) {
    bell_words *words = bell->words;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (!(__atomic_load_n(&words->sleepers, __ATOMIC_SEQ_CST) & seats)) return;
    seats &= __atomic_fetch_and(&words->sleepers, ~seats, __ATOMIC_SEQ_CST);
    if (!seats) return;
    increment(&words->rings);
    if (!bell->piped) {
#ifdef __linux__
        syscall(SYS_futex, &words->rings, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, seats);
#endif
        return;
    }
    for (; seats; seats &= seats - 1) {
        /* A full pipe refuses the byte, but then it is readable already. */
        if (write(bell->writers[__builtin_ctz(seats)], "", 1) < 0) continue;
    }
}

/* Reports `count` arrivals to a bell with one sleeper, and rings only if they were the last.
 * An arrival that the sleeper has already counted can wake it early, never late. */
static inline void bell_arrive(bell_t *bell, int32_t count) {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (__atomic_load_n(&bell->words->sleepers, __ATOMIC_SEQ_CST) &&
        __atomic_sub_fetch(&bell->words->missing, count, __ATOMIC_SEQ_CST) <= 0)
        bell_ring(bell, ALL_SEATS);
}

/* Sleeps until a ring after `rings`, a signal or the deadline. */
static inline void bell_sleep(bell_t *bell, uint32_t seats, uint32_t rings, int64_t deadline) {
    if (!bell->piped) {
#ifdef __linux__
        struct timespec until = {deadline / 1000000000, deadline % 1000000000};
        syscall(SYS_futex, &bell->words->rings, FUTEX_WAIT_BITSET, rings, &until, NULL, seats);
#else
        poll(NULL, 0, 1); /* unrelated processes share no pipe, so nobody can end the sleep */
#endif
        return;
    }
    struct pollfd pipes[BELL_SEATS];
    char hints[64];
    int count = 0;
    int64_t left = deadline - now_ns();
    for (; seats; seats &= seats - 1)
        pipes[count++] = (struct pollfd){bell->readers[__builtin_ctz(seats)], POLLIN, 0};
    if (left <= 0 || poll(pipes, count, (int)((left + 999999) / 1000000)) <= 0) return;
    for (int i = 0; i < count; i++)
        if (pipes[i].revents && read(pipes[i].fd, hints, sizeof hints) < 0) continue;
}

#define YIELD_WINDOW_NS 400000

static inline int will_yield(const patience_t *patience) { return patience->slow_waits < 2; }

/* Yields the CPU for as long as that has lately paid. Returns whether the wait is over. */
static inline int yield_until(lacking_fn lacking, void *context, patience_t *patience,
                              int64_t start) {
    if (!will_yield(patience)) return 0;
    do {
        sched_yield();
        if (lacking(context) <= 0) return 1;
    } while (now_ns() - start < YIELD_WINDOW_NS);
    return 0;
}

/* Waits until nothing is lacking, and returns whether that is so. It sleeps at most once, so it
 * may return 0 before `timeout_ns`: the caller checks for signals and calls again. */
static inline int bell_wait(bell_t *bell, uint32_t seats, lacking_fn lacking, void *context,
                            patience_t *patience, int64_t timeout_ns) {
    bell_words *words = bell->words;
    if (lacking(context) <= 0) return 1;
    if (timeout_ns <= 0) return 0;
    int64_t start = now_ns();
    if (!yield_until(lacking, context, patience, start)) {
        int32_t missing;
        while ((missing = lacking(context)) > 0) {
            uint32_t rings = __atomic_load_n(&words->rings, __ATOMIC_SEQ_CST);
            __atomic_store_n(&words->missing, missing, __ATOMIC_SEQ_CST);
            __atomic_fetch_or(&words->sleepers, seats, __ATOMIC_SEQ_CST);
            __atomic_thread_fence(__ATOMIC_SEQ_CST);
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
