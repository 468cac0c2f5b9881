"""The memory that workers write a rollout's observations into: an area of one shared file.

An area belongs to its rollout for as long as any array views it. The area that was given back last
is kept for the next rollout, since getting new pages costs more than filling them. All other areas
are freed when they are given back, and so is one whose pages a fork has made private.
"""
import weakref

from shmvec.system.limits import naming_limits
from shmvec.system.segment import PAGE_BYTES, check_memory

cimport cython
from libc.stdint cimport int64_t

from shmvec.native.ownership cimport claim_pages, privatise_claims, process_stamp, release_pages
from shmvec.native.sparse_file cimport SparseFile


@cython.final
@cython.no_gc
cdef class Area:
    def __dealloc__(self):
        if self.memory is not None and self.home == process_stamp()[0]:
            self.memory.discard()


@cython.final
@cython.no_gc
cdef class AreaLease:
    """The `base` of a rollout's arrays. When the last of them is gone, the area is given back."""

    def __dealloc__(self):
        cdef bint is_shared = self.claim.start == NULL or release_pages(&self.claim)
        if is_shared and self.area is not None and self.pool.file is not None:
            self.pool.spare = self.area

    cdef int hand_out(self) except -1:
        """Claims the area for the user's arrays, once the workers have finished writing it."""
        cdef Memory memory = self.area.memory
        claim_pages(&self.claim, memory, memory.start, memory.size)
        if self.pool.file is not None:
            self.claim.file, self.claim.offset = self.pool.file.number(), self.area.offset
        return 0


@cython.final
@cython.no_gc
cdef class AreaPool:
    def __init__(self, SparseFile file not None):
        self.file = file
        self.areas = []

    def close(self):
        """Lets go of the file. The rollouts that the user still holds get private pages."""
        if self.file is not None:
            privatise_claims(self.file.number())
        self.file = self.spare = None

    cdef AreaLease lease(self, Py_ssize_t size):
        size = (size // PAGE_BYTES + 1) * PAGE_BYTES
        cdef Area area = self.spare
        self.spare = None
        if area is None or area.memory.size != size:
            area = None
            area = new_area(self, size)
        cdef AreaLease lease = AreaLease.__new__(AreaLease)
        lease.pool, lease.area = self, area
        return lease


cdef Area new_area(AreaPool pool, Py_ssize_t size):
    """Maps a new area, in the first gap of the file that is wide enough."""
    cdef SparseFile file = pool.file
    cdef Area other, area = Area.__new__(Area)
    cdef list living = [each for reference in pool.areas if (each := reference()) is not None]
    cdef int64_t start, end
    check_memory(size, "the rollout")
    taken = [(other.offset, other.offset + other.memory.size) for other in living]
    for start, end in sorted(taken):
        if area.offset + size <= start:
            break
        area.offset = end
    area.home = process_stamp()[0]
    with naming_limits(f"allocate {size} bytes for the rollout"):
        file.extend(area.offset + size)
        area.memory = file.map(area.offset, size)
    pool.areas = [weakref.ref(each) for each in [*living, area]]
    return area
