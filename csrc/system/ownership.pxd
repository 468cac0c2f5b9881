from cpython.object cimport PyObject

from shmvec.native.memory cimport Memory


# A range of whole pages, in a list of all those that are claimed.
cdef struct Claim:
    PyObject* memory
    char* start
    Py_ssize_t size
    Claim* previous
    Claim* next


cdef const unsigned* process_stamp() noexcept
cdef void claim_pages(Claim* claim, Memory memory, char* start, Py_ssize_t size) noexcept
cdef void release_pages(Claim* claim) noexcept
