cdef class Memory:
    cdef char* start
    cdef readonly Py_ssize_t size
    cdef Py_buffer borrowed  # the buffer that `borrow` holds; unused for a mapping

    cdef void discard(self) noexcept
