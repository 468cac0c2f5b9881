from typing import Any, final

from shmvec.native.codec import Codec
from shmvec.native.control_block import ControlBlock
from shmvec.native.slots import SlotRing

@final
class Reply:
    env: int
    op: int
    value: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]

@final
class ReplyReader:
    def __init__(
        self,
        block: ControlBlock,
        codec: Codec,
        ring: SlotRing,
        merging: bool,
        reward_shape: tuple[int, ...] | None,
    ) -> None: ...
