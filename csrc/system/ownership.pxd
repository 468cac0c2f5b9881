from cpython.object cimport PyObject

from shmvec.native.memory cimport Memory


# A range of whole shared pages, of which a forked child gets a private copy. All the claims of a
# process form a circular list.
cdef struct Claim:
    PyObject* memory
    char* start
    Py_ssize_t size
    Claim* previous
    Claim* next


cdef const unsigned* process_stamp() noexcept
cdef void claim_pages(Claim* claim, Memory memory, char* start, Py_ssize_t size) noexcept
cdef void release_pages(Claim* claim) noexcept
