"""The ring of batch slots, and the leases that stop a slot from being reused while it is viewed."""
import os
import weakref

cimport cython
from libc.string cimport memcpy
from posix.mman cimport MAP_ANON, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap

from shmvec.native.memory cimport Memory

RESERVED_SLOTS = FIRST_LEASABLE
LEASABLE_SLOTS = MAX_LEASABLE

cdef list rings = []      # weak references
cdef list snapshots = []  # the ring, slot and contents of each lease, during a fork


@cython.final
@cython.no_gc
@cython.internal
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
        if self.leasable:
            rings[:] = [ring for ring in rings if ring() is not None] + [weakref.ref(self)]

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
#
# The snapshots are taken and dropped inside fork() itself, which Python calls with the GIL held.
# Around its own hooks other threads run, and they may lease a slot or fork too.

cdef extern from *:
    """
    #include <pthread.h>
    static __thread int forking_from_python;  /* C libraries fork without the GIL */
    """
    bint forking_from_python
    int pthread_atfork(void (*before)() noexcept nogil, void (*in_parent)() noexcept nogil,
                       void* in_child)


cdef void before_fork() noexcept nogil:
    if forking_from_python:
        with gil:
            take_snapshots()


cdef void after_fork_in_parent() noexcept nogil:
    if forking_from_python:
        with gil:
            snapshots.clear()


cdef int take_snapshots() except -1:
    cdef SlotRing ring
    for reference in rings:
        if (ring := reference()) is not None:
            free = [ring.free[i] for i in range(ring.free_count)]
            for slot in range(FIRST_LEASABLE, FIRST_LEASABLE + ring.leasable):
                if slot not in free:
                    snapshots.append((ring, slot, ring.address(slot)[:ring.stride]))
    return 0


def expect_fork():
    global forking_from_python
    forking_from_python = True


def adopt_snapshots():
    cdef SlotRing ring
    cdef bytes snapshot
    forget_fork()
    rings.clear()
    while snapshots:
        ring, slot, snapshot = snapshots.pop()
        if mmap(ring.address(slot), ring.stride, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0) == MAP_FAILED:
            raise MemoryError("cannot give the forked process its own copy of a batch")
        memcpy(ring.address(slot), <char*>snapshot, ring.stride)


def forget_fork():
    global forking_from_python
    forking_from_python = False


pthread_atfork(before_fork, after_fork_in_parent, NULL)
os.register_at_fork(before=expect_fork, after_in_parent=forget_fork, after_in_child=adopt_snapshots)
