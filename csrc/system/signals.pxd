from libc.stdint cimport int64_t, uint32_t


cdef extern from "worker_words.h" nogil:
    enum: STACK_BYTES
    ctypedef struct signal_words:
        uint32_t terminated, requests, hurry, undecided, at_terminal, stacks, fatal, size
        char stack[1]

    void publish_stack(signal_words* words, int64_t size, bint fatal)
