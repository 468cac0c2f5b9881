from libc.stdint cimport int64_t, uint32_t


cdef extern from "placement.h" nogil:
    ctypedef struct placement_t:
        pass

    void note_cpu(uint32_t* entry)
    void spread_out(placement_t* self, uint32_t* cpus, int workers, int worker,
                    int64_t* no_move_until)
