/* The observer on Linux and macOS.
 *
 * It would be simpler to get the main thread's stack by sending that thread a signal. But a signal
 * ends C's `poll` and `sleep` early, and the env might take that for its simulator's answer.
 *
 * The observer also kills a worker whose keeper has died, where the kernel does not do so.
 *
 * The observer holds no lock while it is idle, so an env may fork. The child has no observer.
 */
#ifndef SHMVEC_OBSERVER_POSIX_H
#define SHMVEC_OBSERVER_POSIX_H

#include <pthread.h>
#include <sys/wait.h>
#ifdef __linux__
#include <sys/prctl.h>
#endif

#include "signals.h"

#define OBSERVER_STACK_BYTES (256 << 10)
#define DUMP_ATTEMPTS 5
#define MAIN_THREAD_PATIENCE_MS 200

static struct {
    pid_t keeper; /* 0 if the kernel kills this worker when the keeper dies */
    pthread_t main_thread;
    void (*dump_all_stacks)(int);
    int dump_argument;
    int dump_descriptor; /* the descriptor that dump_all_stacks writes to */
    int hurry_signal;
    void *(*hurry)(void *);
} observer;

static inline int start_thread(void *(*run)(void *), size_t stack_bytes) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    if (stack_bytes) pthread_attr_setstacksize(&attributes, stack_bytes);
    int error = pthread_create(&thread, &attributes, run, NULL);
    pthread_attr_destroy(&attributes);
    return !error;
}

/* On Linux, a bare clone makes a copy of the process that runs no fork handlers, sends no SIGCHLD
 * and is hidden from the env's own `wait`. On macOS, `__fork` is the system call without the
 * handlers. Those must not run: OpenBLAS's, for one, waits for its threads. */
#ifdef __linux__
#define copy_process() syscall(SYS_clone, 0, 0, 0, 0, 0)
#define WAIT_FOR_COPY __WALL
#elif defined(__APPLE__)
extern pid_t __fork(void) __attribute__((weak_import));
#define copy_process() (__fork ? __fork() : -1)
#define WAIT_FOR_COPY 0
#else
#define copy_process() fork()
#define WAIT_FOR_COPY 0
#endif

static inline void dump_and_exit(int output) {
    sigset_t faults;
    signal(SIGSEGV, _exit);
    signal(SIGBUS, _exit);
    sigemptyset(&faults);
    sigaddset(&faults, SIGSEGV);
    sigaddset(&faults, SIGBUS);
    sigprocmask(SIG_UNBLOCK, &faults, NULL);
    dup2(output, observer.dump_descriptor);
    observer.dump_all_stacks(observer.dump_argument);
    _exit(0);
}

/* Puts the Python stacks of all threads in `text`. If they do not fit, `text` gets the end of the
 * dump, since the main thread comes last.
 *
 * Reading the frames of a running thread can crash, and the GIL may never be free. So a copy of
 * this process reads them. The copy's memory stands still, and its crash costs only the report. */
static inline void dump_stacks_in_copy(char *text) {
    int ends[2];
    size_t size = 0;
    text[0] = '\0';
    if (pipe(ends)) return;
    pid_t copy = copy_process();
    if (copy == 0) {
        close(ends[0]);
        dump_and_exit(ends[1]);
    }
    /* Reads until the copy has exited and the pipe is empty. The end of the file cannot be relied
     * on to come: a child that the env forks just now holds the pipe open. */
    for (int running = copy > 0, more = 0; running || more;) {
        running = running && waitpid(copy, NULL, WNOHANG | WAIT_FOR_COPY) == 0;
        if (size == TEXT_BYTES - 1) {
            size -= TEXT_BYTES / 2;
            memmove(text, text + TEXT_BYTES / 2, size);
        }
        more = poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, running) > 0;
        ssize_t count = more ? read(ends[0], text + size, TEXT_BYTES - 1 - size) : 0;
        more = count > 0;
        size += more ? count : 0;
    }
    text[size] = '\0';
    close(ends[0]);
    close(ends[1]);
}

static inline void report_main_stack(void) {
    char text[TEXT_BYTES];
    const char *stack = NULL;
    for (int attempt = 0; attempt < DUMP_ATTEMPTS && !stack; attempt++) {
        dump_stacks_in_copy(text);
        stack = find_thread(text, (unsigned long)observer.main_thread);
    }
    publish_thread(this_worker.words, stack);
}

/* Has the worker close its other envs. Envs are best closed on the thread that built them, so the
 * main thread is interrupted first. If it is stuck in C and does not take the request, a new thread
 * takes it. */
static inline void hurry_worker(void) {
    int64_t deadline = now_ns() + MAIN_THREAD_PATIENCE_MS * (int64_t)1000000;
    pthread_kill(observer.main_thread, observer.hurry_signal);
    while (load_acquire(&this_worker.words->hurry)) {
        if (now_ns() > deadline && start_thread(observer.hurry, 0)) return;
        poll(NULL, 0, 2);
    }
}

/* Sends a worker's observer a request, from another process. It is a request to hurry if
 * `words->hurry` is set, and otherwise a request for the main thread's stack. */
static inline void call_observer(signal_words *words) {
    increment(&words->requests);
    wake_word(&words->requests, ALL_SEATS);
}

static inline void await_request(uint32_t *requests, uint32_t served) {
    while (load_acquire(requests) == served) {
        if (observer.keeper) {
            if (getppid() != observer.keeper) kill(getpid(), SIGKILL);
        }
#ifdef __linux__
        else if (!syscall(SYS_futex, requests, FUTEX_WAIT_BITSET, served, NULL, NULL, ALL_SEATS))
            continue;
#endif
        poll(NULL, 0, 100);
    }
}

static void *observe(void *unused) {
    signal_words *words = this_worker.words;
#ifdef __linux__
    prctl(PR_SET_NAME, "shmvec-observer"); /* by which `lock_waits` in resources.py knows it */
#endif
    for (uint32_t served = 0;;) {
        await_request(&words->requests, served);
        served = load_acquire(&words->requests);
        if (load_acquire(&words->hurry))
            hurry_worker();
        else
            report_main_stack();
    }
    return NULL;
}

/* Starts the observer. Python's only way to read stacks without the GIL is the handler that
 * `faulthandler.register` installs. This function takes that handler off `dump_signal` again, so
 * that the observer can call it as a plain function. */
static inline int start_observer(int dump_signal, int dump_descriptor, pid_t keeper,
                                 int hurry_signal, void *(*hurry)(void *)) {
    sigset_t all, before;
    observer.keeper = keeper;
    observer.main_thread = pthread_self();
    observer.dump_all_stacks = signal(dump_signal, SIG_DFL);
    observer.dump_argument = dump_signal;
    observer.dump_descriptor = dump_descriptor;
    observer.hurry_signal = hurry_signal;
    observer.hurry = hurry;
    sigfillset(&all); /* signals must reach the main thread, to interrupt its waits */
    pthread_sigmask(SIG_BLOCK, &all, &before);
    int started = start_thread(observe, OBSERVER_STACK_BYTES);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

#endif
