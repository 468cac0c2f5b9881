from typing import final

@final
class Pacer:
    overlaps: bool
    def __init__(
        self, envs: int, workers: int, cpus: int, may_split: bool, uneven: bool = False
    ) -> None: ...
