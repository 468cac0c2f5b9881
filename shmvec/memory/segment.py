"""Nameless files that processes share. The kernel frees one when its last user is gone."""

import os
import secrets
import tempfile
from multiprocessing import reduction
from typing import Any

from shmvec._platform import PORTABLE
from shmvec.native.memory import Memory
from shmvec.native.system import open_unlinked_shm
from shmvec.resources import available_memory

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
        return _receive, (type(self), reduction.DupFd(self.number))


def _receive(cls: type[Descriptor], duplicate: Any) -> Descriptor:
    descriptor = cls(duplicate.detach())
    os.set_inheritable(descriptor.number, False)
    return descriptor


class Segment(Descriptor):
    """Shared memory. It starts empty and is sized once, which is all that macOS allows."""

    @classmethod
    def create(cls) -> "Segment":
        if PORTABLE:
            return cls(open_unlinked_shm(f"/shmvec-{secrets.token_hex(8)}".encode()))
        return cls(os.memfd_create("shmvec"))

    def allocate(self, size: int) -> Memory:
        os.ftruncate(self.number, max(size, 1))
        return self.map(size)

    def map(self, size: int) -> Memory:
        return Memory.map(self.number, max(size, 1))


def check_memory(size: int, what: str) -> None:
    """The kernel accepts a segment of any size, and kills someone when its pages run out."""
    if size > _SMALL and size > (available := available_memory()):
        raise MemoryError(f"{what} needs {size} bytes of memory, but {available} are available")


def sparse_file() -> Descriptor:
    """A file that grows by writing at any offset."""
    if PORTABLE:
        with tempfile.TemporaryFile() as file:
            return Descriptor(os.dup(file.fileno()))
    return Descriptor(os.memfd_create("shmvec-spill"))


def bell_pipes(count: int) -> list[tuple[Descriptor, Descriptor]]:
    """What `count` sleepers need to be woken: nothing where there are futexes."""
    pipes = []
    for _ in range(count if PORTABLE else 0):
        reader, writer = os.pipe()
        pipes.append((Descriptor(reader), Descriptor(writer)))
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)
    return pipes


def pipe_numbers(pipes: list[tuple[Descriptor, Descriptor]]) -> list[tuple[int, int]]:
    return [(reader.number, writer.number) for reader, writer in pipes]
