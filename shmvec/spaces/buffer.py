"""SharedBuffer: one batch of a space in one segment."""

from typing import Any

import cloudpickle
from gymnasium import Space

from shmvec.native.buffer import Buffer
from shmvec.native.codec import Codec
from shmvec.native.memory import Memory
from shmvec.spaces.layout import BatchLayout
from shmvec.system.segment import Segment, check_sendable, open_memory


class SharedBuffer(Buffer):
    """`n` values of `space` in memory that processes share.

    `memory` lays it over a `SharedMemory` or any writable buffer, of at least
    `required_nbytes(space, n)` bytes, instead of new memory. It can be an argument of a Process, or
    go through a Pipe or Queue. Raises TypeError for a space without a fixed size.
    """

    def __init__(self, space: Space, n: int, memory: Any = None) -> None:
        layout = BatchLayout(space, n, "value")
        self._open(space, layout, *open_memory(memory, layout.nbytes, "the SharedBuffer"))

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
        segment = check_sendable(self._segment, "SharedBuffer")
        # The layout carries the functions of registered spaces, which the receiver may lack.
        return cloudpickle.dumps((self.space, self._layout)), segment

    def __setstate__(self, state: tuple[bytes, Segment]) -> None:
        (space, layout), segment = cloudpickle.loads(state[0]), state[1]
        self._open(space, layout, segment, segment.map(layout.nbytes))

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer.__new__, (type(self),), self.__getstate__()
