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
    """A batch of `n` values of `space`, in memory that processes share.

    Args:
        space: Box, Discrete, MultiDiscrete, MultiBinary, Text, OneOf or a registered space, in any
            nesting of Tuple and Dict. A space without a fixed size is a `TypeError`.
        n: The number of rows.
        memory: Your own memory to use, with at least `required_nbytes(space, n)` bytes: a
            `SharedMemory`, or any writable, contiguous buffer that holds no Python objects. Its
            contents are left as they are, and you may close the `SharedMemory` afterwards.

    Attributes:
        nbytes: The size of the batch.

    A buffer can be an argument of a `Process`, or go through a `Pipe` or `Queue` to one that is
    running. The sender must live until it has arrived. A pickled buffer can be loaded once, and
    only by a process with the sender's `authkey`, as its children have.

    Unrelated processes attach by name, with `memory=SharedMemory(name)`. Except on Windows, Python
    unlinks that when such a process exits, unless it passes `track=False`, or before 3.13 calls
    `multiprocessing.resource_tracker.unregister(memory._name, "shared_memory")`.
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
        """Returns the size of `SharedBuffer(space, n)`, without making one."""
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
