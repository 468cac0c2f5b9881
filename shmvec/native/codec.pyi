from typing import final

from shmvec.spaces.layout import BatchLayout

@final
class Codec:
    n: int
    nbytes: int
    stream: bool
    def __init__(
        self,
        layout: BatchLayout,
        stream: bool = False,
        smallest_view: int = 0,
        viewed: bool = False,
    ) -> None: ...
