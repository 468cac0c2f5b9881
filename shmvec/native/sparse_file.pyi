from typing import final

from shmvec.system.segment import Descriptor

@final
class SparseFile:
    def __init__(self, descriptor: Descriptor) -> None: ...

def resize(number: int, size: int) -> None: ...
