"""Nameless files that processes share. The kernel frees one when its last user is gone."""

import errno
import mmap
import os
import secrets
import tempfile
from multiprocessing.shared_memory import SharedMemory
from typing import Any

from shmvec.native.memory import Memory
from shmvec.native.sparse_file import SparseFile
from shmvec.native.syscalls import open_memfd, open_unlinked_shm
from shmvec.system.limits import naming_limits
from shmvec.system.platform import PORTABLE
from shmvec.system.resources import available_memory
from shmvec.system.stdlib import duplicate_for_pickle, shared_memory_descriptor

PAGE_BYTES = mmap.PAGESIZE
# Less than this is not worth the few hundred microseconds that it takes to read the limits.
_SMALL = 1 << 20


class Descriptor:
    """Owns a file descriptor, and pickles as a duplicate of it."""

    def __init__(self, number: int) -> None:
        self.number = number

    def close(self) -> None:
        number, self.number = self.number, -1
        if number >= 0:
            os.close(number)

    def __del__(self, close: Any = os.close) -> None:  # os may be gone at interpreter exit
        if self.number >= 0:
            close(self.number)

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (type(self), duplicate_for_pickle(self.number))


def _receive(cls: type[Descriptor], ticket: Any) -> Descriptor:
    reserve_standard_streams()
    descriptor = cls(ticket.detach())
    if descriptor.number <= 2:  # from a forkserver that was started without its streams
        descriptor = cls(duplicate(descriptor.number))
        reserve_standard_streams()
    os.set_inheritable(descriptor.number, False)
    return descriptor


def reserve_standard_streams() -> None:
    """Opens the null device on those of descriptors 0 to 2 that are closed.

    Call it before opening anything: a file that took their place would get every library's output.
    """
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)


reserve_standard_streams()  # before the program's own pipes and files take their place


def duplicate(number: int) -> int:
    """Like `os.dup`, but never in the place of a standard stream."""
    reserve_standard_streams()
    return os.dup(number)


def take_standard_output() -> int:
    """Returns a descriptor for it. What is written to the usual one then goes to standard error."""
    own = duplicate(1)
    os.dup2(2, 1)
    return own


def pipe() -> tuple[Descriptor, Descriptor]:
    """The end to read from, and the end to write to."""
    reserve_standard_streams()
    reader, writer = os.pipe()
    return Descriptor(reader), Descriptor(writer)


class Segment(Descriptor):
    """Shared memory. It starts empty and is sized once, which is all that macOS allows."""

    @classmethod
    def create(cls, size: int | None = None) -> "Segment":
        """Without a size, it is left for `allocate`."""
        with naming_limits("create shared memory"):
            name = f"/shmvec-{secrets.token_hex(8)}".encode()
            segment = cls(_memfd(b"shmvec") or open_unlinked_shm(name))
        if size is not None:
            segment.allocate(size)
        return segment

    def allocate(self, size: int) -> Memory:
        with naming_limits(f"allocate {size} bytes of shared memory"):
            os.ftruncate(self.number, max(size, 1))
        return self.map(size)

    @classmethod
    def holding(cls, data: bytes) -> "Segment":
        """A segment for `read`."""
        segment = cls.create()
        segment.allocate(8 + len(data)).write(len(data).to_bytes(8, "little") + data)
        return segment

    def read(self) -> bytes:
        size = int.from_bytes(self.map(8).read(), "little")
        return self.map(8 + size).read()[8:]

    def map(self, size: int) -> Memory:
        with naming_limits(f"map {size} bytes of shared memory"):
            return Memory.map(self.number, max(size, 1))


def check_memory(size: int, what: str) -> None:
    """The kernel accepts a segment of any size, and kills someone when its pages run out."""
    if size > _SMALL and size > (available := available_memory()):
        raise MemoryError(f"{what} needs {size} bytes of memory, but {available} are available")


def open_memory(memory: Any, size: int, what: str) -> tuple[Segment | None, Memory]:
    """New memory for None, or else the user's. Without a segment, it cannot be sent."""
    segment = None
    if memory is None:
        check_memory(size, what)
        segment = Segment.create()
        mapped = segment.allocate(size)
    elif isinstance(memory, SharedMemory):
        # With a mapping of our own, it outlives the user's SharedMemory.close().
        if memory.buf is None:
            raise ValueError("the SharedMemory is closed")
        segment = Segment(duplicate(shared_memory_descriptor(memory)))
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
    if number := _memfd(name):
        return SparseFile(Descriptor(number))
    with tempfile.TemporaryFile() as file:
        return SparseFile(Descriptor(os.dup(file.fileno())))


def _memfd(name: bytes) -> int | None:
    """None where the kernel has no memfd_create, or a sandbox refuses it."""
    reserve_standard_streams()
    try:
        return None if PORTABLE else open_memfd(name)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM, errno.EACCES):
            raise
        return None


def bell_pipes(count: int) -> list[tuple[Descriptor, Descriptor]]:
    """What `count` sleepers need to be woken: nothing where there are futexes."""
    with naming_limits(f"open {count} pipes"):
        pipes = [pipe() for _ in range(count if PORTABLE else 0)]
    for ends in pipes:
        for end in ends:
            os.set_blocking(end.number, False)
    return pipes
