from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, final

from shmvec.native.control_block import ControlBlock, Phase
from shmvec.native.slots import SlotRing
from shmvec.native.spans import Span
from shmvec.spaces.layout import BatchLayout

OLD_STYLE: str

class Autoreset(IntEnum):
    NEXT_STEP = 0
    SAME_STEP = 1
    DISABLED = 2

@final
class Output:
    def open(
        self,
        layout: BatchLayout,
        stream: bool,
        ring: SlotRing,
        autoreset: Autoreset,
        eager: bool,
        reward_shape: tuple[int, ...] | None,
        has_spares: bool,
        spans: dict[int, Span] | None,
    ) -> None: ...
    def check(self, observation: Any) -> None: ...
    @property
    def is_open(self) -> bool: ...

class EnvHolder:
    env: Any
    observation: Any
    info: Any
    prepared: Any
    follower: Any
    is_new: bool
    def enter(self, phase: Phase) -> Phase: ...

@final
class WorkerLoop:
    current: int
    def __init__(
        self,
        block: ControlBlock,
        worker: int,
        holders: Mapping[int, EnvHolder],
        output: Output,
        dumps: Callable[[Any], bytes],
        report: Callable[[BaseException], Any] | None,
    ) -> None: ...
    def serve(self) -> None: ...

def as_reward(value: Any) -> float: ...
def running_env() -> int: ...
def set_running_env(env: int) -> None: ...
