/* Spreads the workers evenly over the CPUs that they and the caller use.
 *
 * A batch takes as long as the CPU with the most workers. The scheduler does not even them out: it
 * counts runnable processes, and a waiting process that yields looks as busy as one that works. So
 * two workers may share a CPU while the caller has its own, or 16 may be split 10 to 6.
 *
 * The scheduler may also have a good reason, such as another program on the emptier CPU. So each
 * move is a trial. If the move doubles the time between the worker's wakes, the worker goes back.
 * All workers then stay where they are for much longer than the trial took.
 *
 * Each process notes its CPU in a shared table: the caller first, then the workers. The entries are
 * only hints. No process stays pinned, and no worker moves to a CPU that is not in the table.
 */
#ifndef SHMVEC_PLACEMENT_H
#define SHMVEC_PLACEMENT_H

#include <stdint.h>

#include "wait.h"

/* One worker's state. All zeros is a valid state. */
typedef struct {
    int64_t last_look;  /* when the worker last considered a move */
    int64_t period;     /* the mean time between its wakes, before that look */
    int wakes;          /* how often it has woken since that look */
    uint32_t came_from; /* the entry of the CPU that it left at that look; 0 if it stayed */
} placement_t;

#ifdef __linux__
#include <sched.h>

#define LOOK_INTERVAL_NS 1000000 /* limits the cost if the scheduler undoes every move */
#define WAKES_PER_LOOK 4
#define PAUSE_FACTOR 100
#define MAX_PAUSE_NS 2000000000

/* Notes this process's CPU in its entry of the table, and returns the entry. An entry is the CPU's
 * number plus one, or 0 if the CPU is unknown. It is written only when it changes. */
static inline uint32_t note_cpu(uint32_t *entry) {
    uint32_t cpu = sched_getcpu() + 1;
    if (cpu > CPU_SETSIZE) cpu = 0;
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

/* Returns the entry of the CPU with the fewest workers, if `here` has at least two more; else 0. */
static inline uint32_t emptier_cpu(const uint32_t *cpus, int workers, uint32_t here) {
    int crowds[CPU_SETSIZE + 1] = {0};
    uint32_t emptiest = here;
    for (int i = 1; i <= workers; i++) crowds[load_acquire(cpus + i)]++;
    for (int i = 0; i <= workers; i++) {
        uint32_t cpu = load_acquire(cpus + i);
        if (cpu && crowds[cpu] < crowds[emptiest]) emptiest = cpu;
    }
    return crowds[here] - crowds[emptiest] >= 2 ? emptiest : 0;
}

/* A worker calls this each time it wakes. `no_move_until` is shared, like `cpus`. */
static inline void spread_out(placement_t *self, uint32_t *cpus, int workers, int worker,
                              int64_t *no_move_until) {
    uint32_t *own = cpus + 1 + worker, here = note_cpu(own), target = 0;
    int64_t now = now_ns(), elapsed = now - self->last_look;
    if (++self->wakes < WAKES_PER_LOOK || elapsed < LOOK_INTERVAL_NS) return;
    int64_t period = elapsed / self->wakes;
    uint32_t came_from = 0;
    if (self->came_from && period > 2 * self->period) {
        int64_t pause = PAUSE_FACTOR * elapsed;
        if (pause > MAX_PAUSE_NS) pause = MAX_PAUSE_NS;
        store_release(no_move_until, now + pause);
        target = self->came_from;
    } else if (here && now >= load_acquire(no_move_until)) {
        if ((target = emptier_cpu(cpus, workers, here))) came_from = here;
    }
    *self = (placement_t){now, period, 0, came_from};
    if (!target) return;
    store_release(own, target); /* before moving, so that no other worker follows */
    move_to(target - 1);
}

#else
#define note_cpu(entry) ((void)0)
#define spread_out(self, cpus, workers, worker, no_move_until) ((void)0)
#endif
#endif
