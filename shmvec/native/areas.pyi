from typing import final

from shmvec.native.sparse_file import SparseFile

PAGE_BYTES: int

@final
class Area: ...

@final
class AreaLease: ...

@final
class AreaPool:
    def __init__(self, file: SparseFile) -> None: ...
    def close(self) -> None: ...
