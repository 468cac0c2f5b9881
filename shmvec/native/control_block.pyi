from enum import IntEnum

from shmvec.native.memory import Memory
from shmvec.native.process_table import ProcessTable
from shmvec.native.sparse_file import SparseFile
from shmvec.system.segment import Segment

class Op(IntEnum):
    STEP = 0
    RESET = 1
    REPEAT = 2
    CALL = 3
    PREPARE = 4

class Phase(IntEnum):
    BUILDING = 0
    WAITING = 1
    STEPPING = 2
    RESETTING = 3
    AUTORESETTING = 4
    CALLING = 5

class OutcomeKind(IntEnum):
    RESULT = 0
    LOST = 1
    ERROR = 2

class ControlBlock:
    envs: int
    processes: ProcessTable
    @staticmethod
    def nbytes(envs: int, workers: int) -> int: ...
    def open_trays(self, trays: Memory) -> None: ...
    def __init__(
        self,
        segment: Segment,
        spill: SparseFile,
        areas: SparseFile,
        envs: int,
        processes: ProcessTable,
    ) -> None: ...
