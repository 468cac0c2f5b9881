from collections.abc import Callable
from enum import IntEnum
from typing import Any

from shmvec.native.codec import Codec
from shmvec.native.control_block import Board
from shmvec.native.slots import SlotRing
from shmvec.worker.hosted_env import Host

class Autoreset(IntEnum):
    NEXT_STEP = 0
    SAME_STEP = 1
    DISABLED = 2

class Stepper:
    current: int
    def __init__(
        self, board: Board, worker: int, envs: range, host: Host, dumps: Callable[[Any], bytes]
    ) -> None: ...
    def attach(self, codec: Codec, ring: SlotRing, autoreset: Autoreset, eager: bool) -> None: ...
    def seat(self, index: int, env: Any, observation: Any) -> None: ...
    def unwrap(self, index: int, env: Any) -> None: ...
    def serve(self, seconds: float) -> None: ...
