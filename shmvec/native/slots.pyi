from typing import final

from shmvec.native.memory import Memory

RESERVED_SLOTS: int
LEASABLE_SLOTS: int

@final
class SlotRing:
    def __init__(self, memory: Memory, stride: int) -> None: ...
