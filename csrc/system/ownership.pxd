from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from shmvec.native.memory cimport Memory


# A range of whole shared pages, of which a forked child gets a private copy. All the claims of a
# process form a circular list.
cdef struct Claim:
    PyObject* memory
    char* start
    Py_ssize_t size
    Claim* previous
    Claim* next
    # The file and the place in it that the pages are from, if this process may keep them for good.
    # Otherwise `file` is -1.
    int file
    int64_t offset


cdef const unsigned* process_stamp() noexcept
cdef void claim_pages(Claim* claim, Memory memory, char* start, Py_ssize_t size) noexcept
cdef bint release_pages(Claim* claim) noexcept
cdef void privatise_claims(int file) noexcept
