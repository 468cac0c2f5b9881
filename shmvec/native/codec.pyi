from shmvec.spaces.layout import BatchLayout

class Codec:
    n: int
    nbytes: int
    def __init__(self, layout: BatchLayout, stream: bool = False) -> None: ...
