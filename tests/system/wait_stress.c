/* Stresses wait.h with threads, where ThreadSanitizer can see: wait_stress ROUNDS PIPED
 *
 * A caller and its workers hand plain memory back and forth, as the engine does. Every sleep may
 * last for 20 s, so a lost wake-up shows as a wait that took that long.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "wait.h"

#define WORKERS 3
#define LOST_NS 20000000000

typedef struct {
    uint32_t posted, finished;
    uint32_t mailbox; /* not atomic: the counters must order it */
} desk_t;

static desk_t desks[WORKERS];
static bell_words caller_words, worker_words;
static bell_t caller_bell = {&caller_words}, worker_bell = {&worker_words};
static uint32_t rounds;

static void fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    exit(1);
}

/* Mostly skips the yielding, so that sleeping and ringing race. */
static void await(bell_t *bell, uint32_t seats, lacking_fn lacking, void *context, unsigned *seed) {
    int64_t start = now_ns();
    patience_t patience;
    do patience = (patience_t){.slow_waits = rand_r(seed) % 8};
    while (!bell_wait(bell, seats, lacking, context, &patience, LOST_NS));
    if (now_ns() - start >= LOST_NS) fail("a wake-up was lost");
    for (volatile int spins = rand_r(seed) % 200; spins > 0; spins--) {}
}

static int32_t lacking_command(void *desk) {
    return load_acquire(&((desk_t *)desk)->posted) == ((desk_t *)desk)->finished;
}

static int32_t lacking_replies(void *unused) {
    int32_t lacking = 0;
    for (int i = 0; i < WORKERS; i++) lacking += desks[i].posted - load_acquire(&desks[i].finished);
    return lacking;
}

static void *work(void *argument) {
    desk_t *desk = argument;
    unsigned seed = desk - desks;
    for (uint32_t round = 0; round < rounds; round++) {
        await(&worker_bell, 1u << (desk - desks), lacking_command, desk, &seed);
        desk->mailbox++;
        store_release(&desk->finished, desk->finished + 1);
        bell_arrive(&caller_bell, 1);
    }
    return NULL;
}

static void add_pipe(bell_t *bell, int seat) {
    int ends[2];
    if (pipe(ends)) fail("no pipe");
    for (int i = 0; i < 2; i++) fcntl(ends[i], F_SETFL, O_NONBLOCK);
    bell->piped = 1;
    bell->readers[seat] = ends[0];
    bell->writers[seat] = ends[1];
}

int main(int argc, char **argv) {
    pthread_t threads[WORKERS];
    unsigned seed = 99;
    rounds = atoi(argv[1]);
    if (atoi(argv[2])) {
        add_pipe(&caller_bell, 0);
        for (int i = 0; i < WORKERS; i++) add_pipe(&worker_bell, i);
    }
    for (int i = 0; i < WORKERS; i++) {
        desks[i].posted = desks[i].finished = -(rounds / 2); /* they wrap halfway */
        pthread_create(&threads[i], NULL, work, &desks[i]);
    }
    for (uint32_t round = 0; round < rounds; round++) {
        for (int i = 0; i < WORKERS; i++) {
            desks[i].mailbox = round;
            store_release(&desks[i].posted, desks[i].posted + 1);
        }
        bell_ring(&worker_bell, (1u << WORKERS) - 1);
        await(&caller_bell, 1, lacking_replies, NULL, &seed);
        for (int i = 0; i < WORKERS; i++)
            if (desks[i].mailbox != round + 1) fail("a reply was stale");
    }
    for (int i = 0; i < WORKERS; i++) pthread_join(threads[i], NULL);
    printf("%u rounds, no lost wake-up\n", rounds);
    return 0;
}
