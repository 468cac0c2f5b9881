/* Keeps two workers from sharing a CPU while the caller, which only waits for them, has its own.
 *
 * With a worker per CPU there is one process too many, and to the scheduler a yielding caller looks
 * as busy as a worker. Any pair may end up sharing, and two workers that do take twice as long.
 *
 * Each process keeps its CPU in a shared table: the caller first, then the workers. The entries are
 * only hints. Nobody stays pinned, and nobody moves to a CPU that the caller is not using already.
 */
#ifndef SHMVEC_PLACEMENT_H
#define SHMVEC_PLACEMENT_H

#include <sched.h>
#include <stdint.h>

#include "wait.h"

#ifdef __linux__
#define MOVE_INTERVAL_NS 1000000 /* in case the scheduler undoes every move */

/* An entry is the CPU's number plus one, or 0 if unknown. It is written only when it changes. */
static inline uint32_t note_cpu(uint32_t *entry) {
    uint32_t cpu = sched_getcpu() + 1;
    if (load_acquire(entry) != cpu) store_release(entry, cpu);
    return cpu;
}

static inline void move_to(int cpu) {
    cpu_set_t allowed, only;
    if (sched_getaffinity(0, sizeof allowed, &allowed) < 0 || !CPU_ISSET(cpu, &allowed)) return;
    CPU_ZERO(&only);
    CPU_SET(cpu, &only);
    if (sched_setaffinity(0, sizeof only, &only) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
}

/* Joins the caller if no worker is there, and another one is here. */
static inline void spread_out(uint32_t *cpus, int workers, int worker, int64_t *next_move) {
    uint32_t *own = cpus + 1 + worker, here = note_cpu(own), callers = load_acquire(cpus);
    int crowded = 0;
    if (!callers) return;
    for (uint32_t *entry = cpus + 1; entry <= cpus + workers; entry++) {
        uint32_t cpu = load_acquire(entry);
        if (cpu == callers) return;
        crowded |= cpu == here && entry != own;
    }
    if (!crowded || now_ns() < *next_move) return;
    *next_move = now_ns() + MOVE_INTERVAL_NS;
    store_release(own, callers); /* first, so that no other worker follows */
    move_to(callers - 1);
}

#else
#define note_cpu(entry) ((void)0)
#define spread_out(cpus, workers, worker, next_move) ((void)0)
#endif
#endif
