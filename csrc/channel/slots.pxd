from shmvec.native.memory cimport Memory


cdef enum:
    # Slots 0 to 2 are never leased.
    SCRATCH = 0      # receives a batch when all leasable slots are leased; the batch is copied
    FIRST_BACKUP = 1  # two slots that take turns holding each env's last good observation
    FIRST_LEASABLE = 3
    MAX_LEASABLE = 6


cdef class SlotRing:
    cdef Memory memory
    cdef Py_ssize_t stride
    cdef int free[MAX_LEASABLE]  # a stack, since the slot freed last is likeliest to be in cache
    cdef int free_count

    cdef char* address(self, int slot) noexcept
    cdef int choose(self) noexcept
    cdef lease(self, int slot)
