from typing import Any, Literal

from shmvec.native.memory import Memory

class EnvRecords:
    rows: int
    sizes: list[int] | None
    is_rolling: bool
    carry: Any
    def __init__(self, shares: list[list[int]], rows: int) -> None: ...
    @property
    def closed(self) -> bool: ...
    def open_trays(self, trays: Memory) -> None: ...
    def env_of(self, row: int) -> int: ...
    def has_been_reset(self) -> bool: ...
    def episode(self, env: int) -> tuple[bool, bool] | None: ...
    def in_rollout(self) -> bool: ...
    def find(
        self,
        condition: Literal[
            "pending",
            "step",
            "reset",
            "call",
            "ready",
            "error",
            "ended",
            "broken",
            "steppable",
            "valid",
            "restarting",
        ],
        which: int | list[int] | None = None,
    ) -> list[int]: ...

def chosen_rows(indices: Any, count: int) -> list[int]: ...
