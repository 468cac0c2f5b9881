cdef class Memory:
    cdef char* start
    cdef readonly Py_ssize_t size
    cdef Py_buffer borrowed  # unused for a mapping

    cdef void discard(self) noexcept
