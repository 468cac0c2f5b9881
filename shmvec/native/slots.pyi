from shmvec.native.memory import Memory

RESERVED_SLOTS: int
LEASABLE_SLOTS: int

class SlotRing:
    def __init__(self, memory: Memory, stride: int) -> None: ...
