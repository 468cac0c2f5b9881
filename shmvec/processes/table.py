"""A process table that can be passed to a new process."""

from typing import Any

from shmvec.native.process_table import ProcessTable
from shmvec.system.segment import Descriptor, Segment, bell_pipes


class SharedProcessTable(ProcessTable):
    def __init__(self, workers: int) -> None:
        segment = Segment.create()
        segment.allocate(self.nbytes(workers))
        self.__setstate__((workers, segment, bell_pipes(1 + workers)))

    def __setstate__(self, state: tuple[int, Segment, list[tuple[Descriptor, Descriptor]]]) -> None:
        self._state = workers, self.segment, pipes = state
        super().__init__(self.segment.map(self.nbytes(workers)), workers, pipes)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessTable.__new__, (type(self),), self._state
