from shmvec.spaces.layout import Layout

class Codec:
    n: int
    nbytes: int
    def __init__(self, layout: Layout, stream: bool = False) -> None: ...
