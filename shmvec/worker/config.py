"""What every worker is given when it starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shmvec.native.control_block import ControlBlock
from shmvec.system.segment import Segment

EnvFn = Callable[[], Any]


@dataclass
class WorkerConfig:
    block: ControlBlock
    slots: Segment  # sized once the spaces are known
    shares: list[list[int]]  # each worker's envs, in ascending order
    env_fns: Sequence[EnvFn] | None  # where they are inherited; otherwise they come in commands
    entropy: tuple[int, ...]  # for the global random generators
    registry: Segment | None  # Gymnasium's, for a worker that has not inherited it
