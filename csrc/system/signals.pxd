from libc.stdint cimport int64_t, uint32_t


cdef extern from "signals.h" nogil:
    ctypedef struct signal_words:
        uint32_t terminated, take_over, undecided, stacks, fatal, size
        char stack[1]

    void become_worker(signal_words* words, const int64_t* keeper_signalled, int stack_pipe,
                       void* (*take_over)(void*) noexcept nogil)
    void handle_job_signal(int number)
    void handle_crash(int number)
    void handle_stack_request(int number)
