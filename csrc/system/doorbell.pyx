"""The compiled methods of shmvec.Doorbell."""
cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.number cimport PyNumber_AsSsize_t
from libc.stdint cimport int32_t, int64_t, uint32_t

from shmvec.native.memory cimport Memory
from shmvec.native.wait cimport (LINE, bell_ring, bell_t, bell_wait, bell_words, increment,
                                 load_acquire, now_ns, open_bell, patience_t, seat_of)

cdef enum:
    SLICE_NS = 50_000_000

cdef struct Channel:
    uint32_t rung
    char after_ringers[LINE - 4]
    uint32_t heard  # rings that a wait has consumed
    char after_waiter[LINE - 4]


@cython.final
@cython.internal
cdef class Watch:
    """The channels that one wait listens to, and how many of them must ring."""
    cdef Memory memory
    cdef object pipes
    cdef Channel** channels
    cdef Py_ssize_t count
    cdef Py_ssize_t needed
    cdef uint32_t seats

    def __dealloc__(self):
        PyMem_Free(self.channels)


cdef int32_t lacking_rings(void* watch) noexcept nogil:
    cdef Channel** channels = (<Watch>watch).channels
    cdef int32_t lacking = (<Watch>watch).needed
    cdef Py_ssize_t i
    for i in range((<Watch>watch).count):
        lacking -= load_acquire(&channels[i].rung) != channels[i].heard
    return lacking


cdef class Bell:
    cdef Memory memory  # None once closed
    cdef object pipes
    cdef readonly Py_ssize_t n
    cdef bell_t bell
    cdef patience_t patience

    @staticmethod
    def nbytes(n):
        """Returns the size of `n` channels. Unlike `required_nbytes`, it does not check `n`."""
        return LINE + n * sizeof(Channel)

    def __init__(self, Memory memory not None, Py_ssize_t n, pipes):
        if memory.size < (needed := self.nbytes(n)):
            raise ValueError(f"the memory has {memory.size} bytes, but {needed} are needed")
        if <size_t>memory.start % sizeof(uint32_t):
            raise ValueError("the memory must start at a multiple of 4 bytes")
        self.memory = memory
        self.pipes = pipes
        self.n = n
        open_bell(&self.bell, <bell_words*>memory.start, pipes)

    def ring(self, channel=0):
        """Rings `channel`. Whoever hears the ring sees every write that was made before it.

        It never blocks, and makes no system call unless a waiter is asleep.
        Raises IndexError for a channel that does not exist, and ValueError once closed.
        """
        cdef Py_ssize_t index = self.checked(channel)
        increment(&self.channel(index).rung)
        bell_ring(&self.bell, seat_of(index))

    def wait(self, channel=0, timeout=None):
        """Consumes one ring of `channel`. Returns False if `timeout` seconds pass first."""
        return bool(self.listen([channel], True, timeout))

    def wait_any(self, channels=None, timeout=None):
        """Waits for any of `channels`, or of all, and consumes one ring of each that has one.

        Returns those channels, or [] if `timeout` seconds pass first.
        """
        return self.listen(channels, False, timeout)

    def wait_all(self, channels=None, timeout=None):
        """Waits until each of `channels`, or of all, has a ring, and consumes one of each.

        If `timeout` seconds pass first, it consumes none and returns False.
        """
        channels = None if channels is None else list(channels)
        return channels == [] or bool(self.listen(channels, True, timeout))

    def close(self):
        self.memory = self.pipes = None

    cdef Py_ssize_t checked(self, channel) except -1:
        if isinstance(channel, float):
            raise TypeError(f"{channel} is no channel; for seconds, write timeout={channel}")
        cdef Py_ssize_t index = PyNumber_AsSsize_t(channel, IndexError)
        if not 0 <= index < self.n:
            raise IndexError(f"channel {index} is out of range for {self.n} channels")
        return index

    cdef Channel* channel(self, Py_ssize_t index) except NULL:
        if self.memory is None:
            raise ValueError("the Doorbell is closed")
        return <Channel*>(self.memory.start + LINE) + index

    cdef list listen(self, channels, bint every, timeout):
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}")
        cdef int64_t left, deadline = now_ns() + <int64_t>(
            1e18 if timeout is None else min(timeout * 1e9, 1e18))
        cdef list indices = list(range(self.n) if channels is None else
                                 {self.checked(channel): None for channel in channels})
        if not indices:
            raise ValueError("there is no channel to wait for")
        cdef Watch watch = Watch.__new__(Watch)
        cdef Py_ssize_t i
        watch.memory, watch.pipes = self.memory, self.pipes
        watch.count = len(indices)
        watch.needed = watch.count if every else 1
        watch.channels = <Channel**>PyMem_Calloc(watch.count, sizeof(Channel*))
        if watch.channels == NULL:
            raise MemoryError()
        for i in range(watch.count):
            watch.channels[i] = self.channel(indices[i])
            watch.seats |= seat_of(indices[i])
        while lacking_rings(<void*>watch) > 0:
            PyErr_CheckSignals()
            self.channel(0)  # raises if another thread has closed it
            left = deadline - now_ns()
            if left <= 0:
                return []
            with nogil:
                bell_wait(&self.bell, watch.seats, lacking_rings, <void*>watch, &self.patience,
                          min(left, SLICE_NS))
        cdef list heard = []
        for i in range(watch.count):
            if load_acquire(&watch.channels[i].rung) != watch.channels[i].heard:
                watch.channels[i].heard += 1
                heard.append(indices[i])
        return heard
