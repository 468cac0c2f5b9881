"""Doorbell: signalling between processes, for people who write their own manager."""

import operator
from typing import Any

from shmvec.native.doorbell import Bell
from shmvec.system.segment import Descriptor, Segment, bell_pipes, check_sendable, open_memory

_MAX_CHANNELS = 65536
_SEATS = 32  # channels this far apart share a pipe, where there are pipes

_Parts = tuple[int, Segment, list[tuple[Descriptor, Descriptor]]]


class Doorbell(Bell):
    """Signals between processes, over `n` channels that count rings.

    Any process may ring a channel, and one at a time may wait on it. Waits release the GIL and end
    on Ctrl-C. A doorbell travels between processes as a `SharedBuffer` does, and a `with` block
    closes it. It does not know when a process dies, so wait with a timeout and check your processes
    in between. A dead process's rings stay, so consume them before you replace it.

    Args:
        n: The number of channels.
        memory: A `SharedMemory` or any writable buffer, so that unrelated processes can attach by
            name. Its first `required_nbytes(n)` bytes must be zeros at first, as a new
            `SharedMemory`'s are. Attaching changes nothing, so earlier rings are still heard.
            Outside Linux, a wait on such a doorbell polls once a millisecond.
    """

    def __init__(self, n: int = 1, memory: Any = None) -> None:
        self._segment, mapped = open_memory(memory, self.required_nbytes(n), "the Doorbell")
        self._pipes = bell_pipes(min(n, _SEATS)) if memory is None else []
        super().__init__(mapped, n, self._pipes)

    @staticmethod
    def required_nbytes(n: int = 1) -> int:
        """Returns the size of `Doorbell(n)`, without making one."""
        if not 1 <= operator.index(n) <= _MAX_CHANNELS:
            raise ValueError(f"n must be from 1 to {_MAX_CHANNELS}, not {n}")
        return Bell.nbytes(int(n))

    def close(self) -> None:
        """Closes this process's copy. The doorbell goes on working in other processes."""
        super().close()
        if self._segment is not None:
            self._segment.close()
        self._pipes = []  # a wait under way keeps them open

    def __enter__(self) -> "Doorbell":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __setstate__(self, state: _Parts) -> None:
        n, self._segment, self._pipes = state
        super().__init__(state[1].map(self.nbytes(n)), n, self._pipes)

    def __reduce__(self) -> tuple[Any, ...]:
        segment = check_sendable(self._segment, "Doorbell")
        return Bell.__new__, (type(self),), (self.n, segment, self._pipes)
