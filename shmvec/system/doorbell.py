"""Doorbell: signalling between processes, for people who write their own manager."""

import operator
from typing import Any

from shmvec.native.doorbell import Bell
from shmvec.system.segment import Descriptor, Segment, bell_pipes

_MAX_CHANNELS = 65536
_SEATS = 32  # channels this far apart share a pipe, where there are pipes

_Parts = tuple[int, Segment, list[tuple[Descriptor, Descriptor]]]


class Doorbell(Bell):
    """`n` channels that count rings. Anyone may ring a channel; one at a time may wait on it.

    It can be an argument of a Process, or go through a Pipe or Queue. A `with` block closes it.
    """

    def __init__(self, n: int = 1) -> None:
        if not 1 <= operator.index(n) <= _MAX_CHANNELS:
            raise ValueError(f"n must be from 1 to {_MAX_CHANNELS}, not {n}")
        segment = Segment.create()
        segment.allocate(self.nbytes(n))
        self.__setstate__((n, segment, bell_pipes(min(n, _SEATS))))

    def close(self) -> None:
        """Lets go of this process's copy. Others go on working."""
        super().close()
        self._segment.close()
        self._pipes: list[tuple[Descriptor, Descriptor]] = []  # a wait under way keeps them open

    def __enter__(self) -> "Doorbell":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __setstate__(self, state: _Parts) -> None:
        n, self._segment, self._pipes = state
        super().__init__(self._segment.map(self.nbytes(n)), n, self._pipes)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._segment.number < 0:
            raise ValueError("the Doorbell is closed")
        return Bell.__new__, (type(self),), (self.n, self._segment, self._pipes)
