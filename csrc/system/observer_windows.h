/* The observer on Windows. There are no signals to handle: the keeper reads the stack of a crash
 * from the file that faulthandler writes to, and a job object ends a worker whose keeper has died.
 */
#ifndef SHMVEC_OBSERVER_WINDOWS_H
#define SHMVEC_OBSERVER_WINDOWS_H

#include <io.h>
#include <signal.h>

#include "worker_words.h"

#define LOOK_INTERVAL_MS 50

static struct {
    signal_words *words;
    HANDLE main_thread;
    DWORD main_id, dumper_id;
    void (*dump_all_stacks)(int);
    int dump_descriptor; /* the descriptor that dump_all_stacks writes to */
    void *(*hurry)(void *);
} observer;

#define become_worker(own_words, keeper_signalled, stack_pipe) (observer.words = (own_words))
#define die_unless_shared(number, sender) ((void)0)
#define handle_job_signal(number) ((void)0)
#define handle_crash(number) ((void)0)
#define call_observer(words) increment(&(words)->requests)

/* Dumps the stacks while the main thread is suspended. Suspending it does not end its waits. */
static DWORD WINAPI dump_stacks(void *unused) {
    CONTEXT registers;
    registers.ContextFlags = CONTEXT_CONTROL;
    observer.dumper_id = GetCurrentThreadId();
    SuspendThread(observer.main_thread);
    GetThreadContext(observer.main_thread, &registers); /* returns once the thread has stopped */
    observer.dump_all_stacks(SIGSEGV);
    observer.dumper_id = 0;
    return ResumeThread(observer.main_thread);
}

/* A frame may be half built, so reading it can fault. This handler then ends only the thread that
 * reads, so that the fault costs the report and not the worker. */
static LONG CALLBACK end_faulting_dumper(EXCEPTION_POINTERS *fault) {
    if (GetCurrentThreadId() != observer.dumper_id) return EXCEPTION_CONTINUE_SEARCH;
    observer.dumper_id = 0;
    ResumeThread(observer.main_thread);
    ExitThread(1);
}

static inline void report_main_stack(void) {
    static char text[TEXT_BYTES];
    int file = (int)_get_osfhandle(observer.dump_descriptor);
    void *guard = AddVectoredExceptionHandler(1, end_faulting_dumper);
    HANDLE dumper = CreateThread(NULL, 0, dump_stacks, NULL, 0, NULL);
    if (dumper) {
        WaitForSingleObject(dumper, INFINITE);
        CloseHandle(dumper);
    }
    RemoveVectoredExceptionHandler(guard);
    int64_t skipped = file_size(file) - (TEXT_BYTES - 1); /* the main thread comes last */
    int64_t size = read_at(file, text, TEXT_BYTES - 1, skipped > 0 ? skipped : 0);
    text[size > 0 ? size : 0] = '\0';
    resize_file(file, 0);
    _lseek(observer.dump_descriptor, 0, SEEK_SET);
    publish_thread(observer.words, find_thread(text, observer.main_id));
}

static DWORD WINAPI hurry_worker(void *unused) { return observer.hurry(NULL) != NULL; }

static DWORD WINAPI observe(void *unused) {
    for (uint32_t served = 0;;) {
        while (load_acquire(&observer.words->requests) == served) nap(LOOK_INTERVAL_MS);
        served = load_acquire(&observer.words->requests);
        if (load_acquire(&observer.words->hurry))
            CloseHandle(CreateThread(NULL, 0, hurry_worker, NULL, 0, NULL));
        else
            report_main_stack();
    }
    return 0;
}

/* Starts the observer. Python's only way to read stacks without the GIL is a signal handler of
 * faulthandler's. On Windows, its handler for SIGSEGV writes the stacks and returns, so the
 * observer can call that handler as a plain function. */
static inline int start_observer(int dump_signal, int dump_descriptor, int keeper, int hurry_signal,
                                 void *(*hurry)(void *)) {
    observer.main_id = GetCurrentThreadId();
    observer.main_thread =
        OpenThread(THREAD_SUSPEND_RESUME | THREAD_GET_CONTEXT, FALSE, observer.main_id);
    observer.dump_all_stacks = signal(SIGSEGV, SIG_DFL);
    signal(SIGSEGV, observer.dump_all_stacks);
    observer.dump_descriptor = dump_descriptor;
    observer.hurry = hurry;
    HANDLE thread = CreateThread(NULL, 0, observe, NULL, 0, NULL);
    return thread && CloseHandle(thread);
}

#endif
