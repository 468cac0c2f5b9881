from typing import final

@final
class Pacer:
    overlaps: bool
    def __init__(
        self, envs: int, may_split: bool, uneven: bool = False, rows: int | None = None
    ) -> None: ...
