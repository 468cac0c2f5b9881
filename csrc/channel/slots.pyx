"""The ring of batch slots, and the leases that stop a slot from being reused while it is viewed."""
import os
import weakref

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.string cimport memcpy
from posix.mman cimport MAP_ANON, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap

from shmvec.native.memory cimport Memory

RESERVED_SLOTS = FIRST_LEASABLE
LEASABLE_SLOTS = MAX_LEASABLE

cdef object rings = weakref.WeakSet()


@cython.final
@cython.no_gc
cdef class Lease:
    """The `base` of the arrays over a slot. NumPy would look through it if it were an array."""
    cdef SlotRing ring
    cdef int slot

    def __dealloc__(self):
        if self.ring is not None:
            self.ring.free[self.ring.free_count] = self.slot
            self.ring.free_count += 1


@cython.final
cdef class SlotRing:
    """`stride` is a multiple of the page size. A slot's pages cost nothing until first used."""

    def __init__(self, Memory memory not None, Py_ssize_t stride):
        self.memory = memory
        self.stride = stride
        self.leasable = max(0, min(memory.size // stride - FIRST_LEASABLE, MAX_LEASABLE))
        self.free_count = self.leasable
        for i in range(self.leasable):
            self.free[i] = FIRST_LEASABLE + i
        self.snapshots = {}
        rings.add(self)

    cdef char* address(self, int slot) noexcept:
        return self.memory.start + slot * self.stride

    cdef int choose(self) noexcept:
        """The slot for the next batch. It counts as free until it is leased."""
        return self.free[self.free_count - 1] if self.free_count else SCRATCH

    cdef lease(self, int slot):
        """A lease on a slot from `choose`, or None if the batch must be copied."""
        if slot == SCRATCH:
            return None
        cdef Lease lease = Lease.__new__(Lease)
        cdef int i = self.free_count - 1
        while self.free[i] != slot:  # others may have been freed since it was chosen
            i -= 1
        self.free_count -= 1
        self.free[i] = self.free[self.free_count]
        lease.ring = self
        lease.slot = slot
        return lease


# A forked child inherits the arrays, but the parent reuses their slot once its own are gone. So the
# child gets private pages with what the slot held at the fork, as for any other array.

def snapshot_leased_slots():
    cdef SlotRing ring
    for ring in list(rings):
        free = [ring.free[i] for i in range(ring.free_count)]
        for slot in range(FIRST_LEASABLE, FIRST_LEASABLE + ring.leasable):
            if slot not in free:
                ring.snapshots[slot] = PyBytes_FromStringAndSize(ring.address(slot), ring.stride)


def drop_snapshots():
    cdef SlotRing ring
    for ring in list(rings):
        ring.snapshots.clear()


def adopt_snapshots():
    cdef SlotRing ring
    cdef bytes snapshot
    for ring in list(rings):
        for slot, snapshot in ring.snapshots.items():
            if mmap(ring.address(slot), ring.stride, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0) == MAP_FAILED:
                raise MemoryError("cannot give the forked process its own copy of a batch")
            memcpy(ring.address(slot), <char*>snapshot, ring.stride)
        ring.snapshots.clear()
    rings.clear()


os.register_at_fork(before=snapshot_leased_slots, after_in_parent=drop_snapshots,
                    after_in_child=adopt_snapshots)
