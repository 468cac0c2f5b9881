"""The ring of batch slots, and the leases that stop a slot from being reused while it is viewed."""
cimport cython

from shmvec.native.memory cimport Memory
from shmvec.native.ownership cimport Claim, claim_pages, release_pages

RESERVED_SLOTS = FIRST_LEASABLE
LEASABLE_SLOTS = MAX_LEASABLE


@cython.final
@cython.no_gc
@cython.internal
cdef class Lease:
    """The `base` of the arrays that view a slot. The slot is free again once the lease is gone.

    A lease must not be an array itself, because NumPy would skip over it when it sets a view's
    base.
    """
    cdef SlotRing ring
    cdef int slot
    cdef Claim claim

    def __dealloc__(self):
        if self.ring is not None:
            release_pages(&self.claim)
            self.ring.free[self.ring.free_count] = self.slot
            self.ring.free_count += 1


@cython.final
cdef class SlotRing:
    """Divides `memory` into slots that each hold one batch, and tracks which slots are free.

    `stride` is the size of a slot, and is a multiple of the page size. A slot's pages cost nothing
    until they are first used.
    """

    def __init__(self, Memory memory not None, Py_ssize_t stride):
        self.memory = memory
        self.stride = stride
        self.free_count = max(0, min(memory.size // stride - FIRST_LEASABLE, MAX_LEASABLE))
        for i in range(self.free_count):
            self.free[i] = FIRST_LEASABLE + i

    cdef char* address(self, int slot) noexcept:
        return self.memory.start + slot * self.stride

    cdef int choose(self) noexcept:
        """Returns the slot for the next batch. The slot counts as free until it is leased."""
        return self.free[self.free_count - 1] if self.free_count else SCRATCH

    cdef lease(self, int slot):
        """A lease on a slot from `choose`, or None if the batch must be copied."""
        if slot == SCRATCH:
            return None
        cdef Lease lease = Lease.__new__(Lease)
        cdef int i = self.free_count - 1
        while self.free[i] != slot:  # other slots may have been freed since this one was chosen
            i -= 1
        self.free_count -= 1
        self.free[i] = self.free[self.free_count]
        lease.ring = self
        lease.slot = slot
        claim_pages(&lease.claim, self.memory, self.address(slot), self.stride)
        return lease
