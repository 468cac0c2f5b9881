from libc.stdint cimport int32_t, int64_t, uint32_t


cdef extern from "wait.h" nogil:
    enum: BELL_SEATS
    const uint32_t ALL_SEATS

    ctypedef struct bell_words:
        pass

    ctypedef struct bell_t:
        bell_words* words
        bint piped
        int readers[32]
        int writers[32]

    ctypedef struct patience_t:
        pass

    ctypedef int32_t (*lacking_fn)(void*) noexcept nogil

    uint32_t load_acquire(const uint32_t* word)
    void store_release(uint32_t* word, uint32_t value)
    void increment(uint32_t* word)
    int64_t now_ns()
    void bell_ring(bell_t* bell, uint32_t seats)
    void bell_arrive(bell_t* bell, int32_t count)
    bint bell_wait(bell_t* bell, uint32_t seats, lacking_fn lacking, void* context,
                   patience_t* patience, int64_t timeout_ns)


cdef enum:
    # Words that different processes write are kept this many bytes apart, so that they do not share
    # a cache line.
    LINE = 128


cdef inline int open_bell(bell_t* bell, bell_words* words, pipes) except -1:
    """Sets up this process's handle on the bell whose shared part is `words`.

    `pipes` has a (reader, writer) pair of Descriptors for each seat. If it is empty, the bell is a
    futex. Whoever owns the bell must keep the pipes open.
    """
    bell.words = words
    bell.piped = len(pipes) > 0
    for seat, (reader, writer) in enumerate(pipes[:BELL_SEATS]):
        bell.readers[seat] = reader.number
        bell.writers[seat] = writer.number
    return 0


cdef inline uint32_t seat_of(Py_ssize_t index) noexcept nogil:
    return (<uint32_t>1) << (index % BELL_SEATS)


cdef inline int64_t in_ns(double seconds) noexcept:
    """`seconds` in nanoseconds. Infinity becomes 30 years, which leaves room to add the time."""
    return <int64_t>min(seconds * 1e9, 1e18)
