"""Segments: nameless files that processes share as memory.

The kernel frees a segment when its last user is gone.
"""

import contextlib
import math
import mmap
from collections.abc import Iterable
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np

from shmvec.native.memory import Memory
from shmvec.native.sparse_file import SparseFile, resize
from shmvec.system.host import host
from shmvec.system.limits import naming_limits
from shmvec.system.platform import PORTABLE
from shmvec.system.resources import available_memory
from shmvec.system.stdlib import duplicate_for_pickle

PAGE_BYTES = mmap.ALLOCATIONGRANULARITY  # a mapping starts at a multiple of this
# Sizes up to this are not checked, since reading the memory limits takes a few hundred
# microseconds.
_SMALL = 1 << 20
_HUGE_PAGE = 2 << 20


class Descriptor:
    """Owns a file descriptor, or on Windows a handle, and pickles as a duplicate of it."""

    number = -1  # in case Ctrl-C cuts the constructor short

    def __init__(self, number: int) -> None:
        self.number = number

    def close(self) -> None:
        number, self.number = self.number, -1
        if number >= 0:
            host.close(number)

    def __del__(self, close: Any = host.close) -> None:  # host may be gone at interpreter exit
        if self.number >= 0:
            close(self.number)

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (type(self), duplicate_for_pickle(self.number))


def _receive(cls: type[Descriptor], ticket: Any) -> Descriptor:
    return cls(host.receive(ticket))


class Segment(Descriptor):
    """A nameless file of shared memory. It starts empty and is sized once, as macOS demands."""

    @classmethod
    def create(cls, size: int | None = None) -> "Segment":
        """Creates a segment of `size` bytes. Without a size, call `allocate` later."""
        with naming_limits("create shared memory"):
            segment = cls(host.open_segment())
        if size is not None:
            segment.allocate(size)
        return segment

    def allocate(self, size: int) -> Memory:
        with naming_limits(f"allocate {size} bytes of shared memory"):
            resize(self.number, max(size, 1))
        return self.map(size)

    @classmethod
    def holding(cls, data: bytes) -> "Segment":
        """Creates a segment that holds `data`, which `read` returns in any process."""
        segment = cls.create()
        segment.allocate(8 + len(data)).write(len(data).to_bytes(8, "little") + data)
        return segment

    def read(self) -> bytes:
        size = int.from_bytes(self.map(8).read(), "little")
        return self.map(8 + size).read()[8:]

    def map(self, size: int, offset: int = 0) -> Memory:
        with naming_limits(f"map {size} bytes of shared memory"):
            return Memory.map(self.number, max(size, 1), offset)


def check_memory(size: int, what: str) -> None:
    """Raises MemoryError if `size` bytes are not available. `what` names them in the message.

    The kernel itself accepts a segment of any size, and kills a process when the pages run out.
    """
    if size > _SMALL and size > (available := available_memory()):
        raise MemoryError(f"{what} needs {size} bytes of memory, but {available} are available")


def zero_pages(size: int, dense: Iterable[tuple[int, int]] = ()) -> mmap.mmap:
    """Returns private memory of zeros, whose pages cost nothing until they are written.

    `dense` has the start and size of ranges that will be written all over. Where the system has
    huge pages, only those ranges get them: they are quicker to get, but take in their neighbours.
    """
    with naming_limits(f"map {size} bytes"):
        pages = host.zero_pages(max(size, 1))
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_NOHUGEPAGE)
        for start, length in dense:
            if length > _HUGE_PAGE:
                pages.madvise(mmap.MADV_HUGEPAGE, start - start % PAGE_BYTES, length)
    return pages


def zero_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """As `np.zeros`, for an array that may stay mostly unused, and be larger than the memory."""
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or size < PAGE_BYTES:
        return np.zeros(shape, dtype)
    return np.ndarray(shape, dtype, zero_pages(size))


def open_memory(memory: Any, size: int, what: str) -> tuple[Segment | None, Memory]:
    """Returns the segment and the mapping of the user's `memory`, or of new memory if it is None.

    A plain buffer has no segment, and so cannot be sent to another process.
    """
    segment = None
    if memory is None:
        check_memory(size, what)
        segment = Segment.create()
        mapped = segment.allocate(size)
    elif isinstance(memory, SharedMemory):
        # The memory is mapped a second time, so that it outlives the user's SharedMemory.close().
        if memory.buf is None:
            raise ValueError("the SharedMemory is closed")
        segment = Segment(host.open_shared_memory(memory))
        mapped = segment.map(memory.size)
    elif isinstance(memory, str):
        raise TypeError(f"to attach by name, give SharedMemory({memory!r}) as the memory")
    else:
        mapped = Memory.borrow(memory)
    return segment, mapped


def check_sendable(segment: Segment | None, name: str) -> Segment:
    if segment is None:
        raise TypeError(
            f"a {name} over a plain buffer cannot be sent to another process; "
            "lay a new one over the same memory there"
        )
    if segment.number < 0:
        raise ValueError(f"the {name} is closed")
    return segment


def sparse_file(name: bytes) -> SparseFile:
    return SparseFile(Descriptor(host.open_sparse_file(name)))


def bell_pipes(count: int) -> list[tuple[Descriptor, Descriptor]]:
    """Opens a pipe for waking each of `count` sleepers. Where there are futexes, it opens none."""
    with naming_limits(f"open {count} pipes"):
        ends = (host.open_hint() for _ in range(count if PORTABLE else 0))
        return [(Descriptor(reader), Descriptor(writer)) for reader, writer in ends]
