/* What the caller and the keeper ask of a worker's observer, and the stacks that come back. */
#ifndef SHMVEC_WORKER_WORDS_H
#define SHMVEC_WORKER_WORDS_H

#include <stdio.h>
#include <string.h>

#include "wait.h"

#define STACK_BYTES 8192
#define TEXT_BYTES 65536 /* the room for a dump of all threads' stacks */

/* In shared memory, one per worker. All zeros is a valid state. */
typedef struct {
    uint32_t terminated;  /* by the caller: the next job signal is for this worker alone */
    uint32_t requests;    /* counts the requests to the worker's observer: see observer.h */
    uint32_t hurry;       /* by the keeper, and cleared by the thread that obeys: see closing.py */
    /* By the worker: it is waiting to see whether a signal was for the whole job. That time does
     * not count towards the env's timeouts. */
    uint32_t undecided;
    uint32_t at_terminal; /* by the worker: it is at a debugger's prompt; Ctrl-C is the caller's */
    uint32_t stacks;      /* counts the stacks that have been written to `stack` */
    uint32_t fatal;       /* whether the last stack is that of a crash */
    uint32_t size;
    char stack[STACK_BYTES];
} signal_words;

/* Tells the caller that `size` bytes of `words->stack` are new. */
static inline void publish_stack(signal_words *words, int64_t size, int fatal) {
    words->size = size > 0 ? (uint32_t)size : 0;
    words->fatal = fatal;
    increment(&words->stacks);
}

/* Returns where a thread's stack starts in faulthandler's `text`, or NULL. The last match is the
 * right one, since a thread that is just starting has the id of its creator. */
static inline const char *find_thread(const char *text, unsigned long thread) {
    char heading[32];
    const char *stack = NULL;
    snprintf(heading, sizeof heading, "0x%0*lx", 2 * (int)sizeof thread, thread);
    for (const char *found = text; (found = strstr(found, heading)); found++) stack = found;
    return stack;
}

/* Publishes the stack that `find_thread` has found, up to where the next thread's begins. */
static inline void publish_thread(signal_words *words, const char *stack) {
    size_t size = stack ? strnlen(stack, STACK_BYTES) : 0;
    const char *next = stack ? strstr(stack, "\n\n") : NULL;
    if (next && (size_t)(next - stack) < size) size = next - stack;
    if (stack) memcpy(words->stack, stack, size);
    publish_stack(words, size, 0);
}

#endif
