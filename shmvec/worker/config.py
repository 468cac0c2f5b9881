"""What every worker is given when it starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shmvec.native.control_block import ControlBlock
from shmvec.native.process_table import ProcessTable
from shmvec.system.segment import Descriptor, Segment, sparse_file

EnvFn = Callable[[], Any]


class SharedControlBlock(ControlBlock):
    """A control block that can be passed to a new process."""

    def __init__(self, envs: int, processes: ProcessTable) -> None:
        segment = Segment.create()
        segment.allocate(self.nbytes(envs, processes.workers))
        self.__setstate__((segment, sparse_file(), envs, processes))

    def __setstate__(self, state: tuple[Segment, Descriptor, int, ProcessTable]) -> None:
        self._state = segment, spill, envs, processes = state
        super().__init__(segment.map(self.nbytes(envs, processes.workers)), spill, envs, processes)

    def __reduce__(self) -> tuple[Any, ...]:
        return ControlBlock.__new__, (type(self),), self._state


@dataclass
class WorkerConfig:
    block: SharedControlBlock
    slots: Segment  # sized once the spaces are known
    shares: list[list[int]]  # each worker's envs, in ascending order
    env_fns: Sequence[EnvFn] | None  # where they are inherited; otherwise they come in commands
    entropy: tuple[int, ...]  # for the global random generators
    registry: Segment | None  # Gymnasium's, for a worker that has not inherited it
