from typing import final

@final
class Pacer:
    overlaps: bool
    def __init__(self, envs: int, workers: int, cpus: int, caller_steps: bool) -> None: ...
