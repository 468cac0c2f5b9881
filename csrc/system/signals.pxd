from libc.stdint cimport int64_t, uint32_t


cdef extern from "signals.h" nogil:
    ctypedef struct signal_words:
        uint32_t terminated, requests, hurry, undecided, at_terminal, stacks, fatal, size
        char stack[1]

    void become_worker(signal_words* words, const int64_t* keeper_signalled, int stack_pipe)
    void die_unless_shared(int number, int sender)
    void handle_job_signal(int number)
    void handle_crash(int number)
