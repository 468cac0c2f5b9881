"""SharedBuffer: one batch of a space in one segment."""

from multiprocessing.shared_memory import SharedMemory
from typing import Any

import cloudpickle
from gymnasium import Space

from shmvec.native.buffer import Buffer
from shmvec.native.codec import Codec
from shmvec.native.memory import Memory
from shmvec.spaces.layout import BatchLayout
from shmvec.system.segment import Segment, check_memory, duplicate
from shmvec.system.stdlib import shared_memory_descriptor


class SharedBuffer(Buffer):
    """`n` values of `space` in memory that processes share.

    `memory` lays it over a `SharedMemory` or any writable buffer, of at least
    `required_nbytes(space, n)` bytes, instead of new memory. It can be an argument of a Process, or
    go through a Pipe or Queue. Raises TypeError for a space without a fixed size.
    """

    def __init__(self, space: Space, n: int, memory: Any = None) -> None:
        layout = BatchLayout(space, n, "value")
        if memory is None:
            check_memory(layout.nbytes, "the SharedBuffer")
            segment = Segment.create()
            self._open(space, layout, segment, segment.allocate(layout.nbytes))
        elif isinstance(memory, SharedMemory):
            # With a mapping of our own, the views outlive the user's SharedMemory.close().
            if memory.buf is None:
                raise ValueError("the SharedMemory is closed")
            segment = Segment(duplicate(shared_memory_descriptor(memory)))
            self._open(space, layout, segment, segment.map(memory.size))
        else:
            self._open(space, layout, None, Memory.borrow(memory))

    def _open(
        self, space: Space, layout: BatchLayout, segment: Segment | None, memory: Memory
    ) -> None:
        super().__init__(Codec(layout, viewed=True), memory)
        self.space = space
        self.n = layout.n
        self.nbytes = layout.nbytes
        self._layout = layout
        self._segment = segment

    @staticmethod
    def required_nbytes(space: Space, n: int) -> int:
        """The size of `SharedBuffer(space, n)`, without making one."""
        return BatchLayout(space, n, "value").nbytes

    def close(self) -> None:
        """Lets go of the memory. Views stay valid, and the last of them frees it."""
        super().close()
        if self._segment is not None:
            self._segment.close()

    def __enter__(self) -> "SharedBuffer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[bytes, Segment]:
        if self._segment is None:
            raise TypeError(
                "a SharedBuffer over a plain buffer cannot be sent to another process; "
                "lay a new one over the same memory there"
            )
        if self._segment.number < 0:
            raise ValueError("the SharedBuffer is closed")
        # The layout carries the functions of registered spaces, which the receiver may lack.
        return cloudpickle.dumps((self.space, self._layout)), self._segment

    def __setstate__(self, state: tuple[bytes, Segment]) -> None:
        (space, layout), segment = cloudpickle.loads(state[0]), state[1]
        self._open(space, layout, segment, segment.map(layout.nbytes))

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer.__new__, (type(self),), self.__getstate__()
