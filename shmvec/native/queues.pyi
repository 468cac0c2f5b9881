from typing import final

from shmvec.native.control_block import ControlBlock

@final
class CommandQueues:
    def __init__(self, block: ControlBlock, concurrency: int | None) -> None: ...
