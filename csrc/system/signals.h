/* A worker's signal handlers. They are in C because the worker may be stuck outside Python.
 *
 * They call only what POSIX lists as async-signal-safe, and tests/system/test_handlers.py holds that.
 *
 * Crashes. faulthandler writes the Python stack into a pipe, and then passes the signal on to the
 * handler here, which moves the text into shared memory, where it outlives the worker.
 *
 * Job signals. A scheduler warns a job by signalling all of its processes. That is meant for the
 * trainer, which will close its envs. A signal to this worker alone is meant to end it. The two
 * differ in whether the keeper gets the signal too.
 */
#ifndef SHMVEC_SIGNALS_H
#define SHMVEC_SIGNALS_H

#include <errno.h>
#include <signal.h>

#include "wait.h"

#define STACK_BYTES 8192
#define JOB_SIGNAL_NS 1000000000 /* the most by which the keeper's signal may come later */

/* In shared memory, one per worker. All zeros is a valid state. */
typedef struct {
    uint32_t terminated;  /* by the caller: the next job signal is for this worker alone */
    uint32_t requests;    /* to the worker's observer: see observer.h */
    uint32_t hurry;       /* by the keeper, until a thread has taken it up: see closing.py */
    uint32_t undecided;   /* it waits to see whom a signal was for, which is no time of the env's */
    uint32_t at_terminal; /* it is at a debugger's prompt, where Ctrl-C is meant for the caller */
    uint32_t stacks;      /* counts those that were written */
    uint32_t fatal;       /* the last one is that of a crash */
    uint32_t size;
    char stack[STACK_BYTES];
} signal_words;

static struct {
    pid_t pid; /* an env's forked child inherits the handlers, but is no worker */
    signal_words *words;
    const int64_t *keeper_signalled; /* when, by signal number */
    int64_t accounted[32];           /* those times that have explained a signal already */
    int stack_pipe;
} this_worker;

static inline void die_by(int number) {
    signal(number, SIG_DFL);
    raise(number);
}

/* `sender` is 0 if it is unknown. */
static inline void die_unless_shared(int number, pid_t sender) {
    int64_t arrival = now_ns();
    pid_t pid = getpid();
    if (number == SIGINT && load_acquire(&this_worker.words->at_terminal)) return;
    while (pid == this_worker.pid && sender != pid && now_ns() < arrival + JOB_SIGNAL_NS &&
           !load_acquire(&this_worker.words->terminated)) {
        int64_t when = __atomic_load_n(this_worker.keeper_signalled + number, __ATOMIC_ACQUIRE);
        int shared = when != this_worker.accounted[number] || when > arrival - JOB_SIGNAL_NS;
        store_release(&this_worker.words->undecided, !shared);
        if (shared) {
            this_worker.accounted[number] = when;
            return;
        }
        poll(NULL, 0, 2);
    }
    die_by(number);
}

static inline void on_job_signal(int number, siginfo_t *info, void *context) {
    int saved = errno;
    die_unless_shared(number, info->si_pid);
    errno = saved;
}

/* Tells the caller that `size` bytes of `words->stack` are new. */
static inline void publish_stack(ssize_t size, int fatal) {
    this_worker.words->size = size > 0 ? size : 0;
    this_worker.words->fatal = fatal;
    increment(&this_worker.words->stacks);
}

static inline void on_crash(int number, siginfo_t *info, void *context) {
    char rest[512];
    if (getpid() == this_worker.pid)
        publish_stack(read(this_worker.stack_pipe, this_worker.words->stack, STACK_BYTES), 1);
    while (read(this_worker.stack_pipe, rest, sizeof rest) > 0) continue;
    die_by(number);
}

static inline void handle(int number, void (*handler)(int, siginfo_t *, void *)) {
    struct sigaction action = {.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK};
    action.sa_sigaction = handler;
    sigaction(number, &action, NULL);
}

static inline void become_worker(signal_words *words, const int64_t *keeper_signalled,
                                 int stack_pipe) {
    this_worker.pid = getpid();
    this_worker.words = words;
    this_worker.keeper_signalled = keeper_signalled;
    for (int number = 0; number < 32; number++)
        this_worker.accounted[number] = keeper_signalled[number];
    this_worker.stack_pipe = stack_pipe;
}

#define handle_job_signal(number) handle(number, on_job_signal)
#define handle_crash(number) handle(number, on_crash)

#endif
