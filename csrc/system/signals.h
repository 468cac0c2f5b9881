/* A worker's signal handlers. They are in C because the worker may be stuck outside Python.
 *
 * The handlers call only what POSIX lists as async-signal-safe. tests/system/test_handlers.py
 * checks that.
 *
 * Crashes. faulthandler writes the Python stack into a pipe, and then passes the signal on to the
 * handler here. That handler moves the text into shared memory, where it outlives the worker.
 *
 * Job signals. A job scheduler warns a job by signalling all of its processes. Such a signal is
 * meant for the trainer, which will close its envs, so the worker ignores it. A signal to this
 * worker alone is meant to end it. The worker tells the two apart by whether the keeper gets the
 * signal too.
 */
#ifndef SHMVEC_SIGNALS_H
#define SHMVEC_SIGNALS_H

#include <errno.h>
#include <signal.h>

#include "worker_words.h"

#define JOB_SIGNAL_NS 1000000000 /* how long a worker waits for the keeper to get a signal too */

static struct {
    pid_t pid; /* an env's forked child inherits the handlers, but is no worker */
    signal_words *words;
    const int64_t *keeper_signalled; /* when the keeper last got each signal, by number */
    int64_t accounted[32];           /* by number: the last such time that excused a signal */
    int stack_pipe;
} this_worker;

static inline void die_by(int number) {
    signal(number, SIG_DFL);
    raise(number);
}

/* Ends the process by the signal, unless that was for the whole job, or is Ctrl-C at a debugger's
 * prompt. `sender` is 0 if it is unknown. */
static inline void die_unless_shared(int number, pid_t sender) {
    int64_t arrival = now_ns();
    pid_t pid = getpid();
    if (number == SIGINT && load_acquire(&this_worker.words->at_terminal)) return;
    while (pid == this_worker.pid && sender != pid && now_ns() < arrival + JOB_SIGNAL_NS &&
           !load_acquire(&this_worker.words->terminated)) {
        int64_t when = load_acquire(this_worker.keeper_signalled + number);
        int shared = when != this_worker.accounted[number] || when > arrival - JOB_SIGNAL_NS;
        store_release(&this_worker.words->undecided, !shared);
        if (shared) {
            this_worker.accounted[number] = when;
            return;
        }
        nap(2);
    }
    die_by(number);
}

static inline void on_job_signal(int number, siginfo_t *info, void *context) {
    int saved = errno;
    die_unless_shared(number, info->si_pid);
    errno = saved;
}

static inline void on_crash(int number, siginfo_t *info, void *context) {
    char rest[512];
    signal_words *words = this_worker.words;
    if (getpid() == this_worker.pid)
        publish_stack(words, read(this_worker.stack_pipe, words->stack, STACK_BYTES), 1);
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
