from libc.stdint cimport int64_t, uint32_t


cdef extern from "placement.h" nogil:
    void note_cpu(uint32_t* entry)
    void spread_out(uint32_t* cpus, int workers, int worker, int64_t* next_move)
