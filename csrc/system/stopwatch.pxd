cdef extern from "stopwatch.h" nogil:
    ctypedef struct stopwatch_t:
        pass

    void stopwatch_start(stopwatch_t* watch)
    float stopwatch_stop(stopwatch_t* watch)
