from collections.abc import Callable
from typing import Any

from shmvec.native.pacer import Pacer
from shmvec.native.rows import Rows

class Schedule:
    engine: Any
    queue: list[int]
    active: int
    unfinished: int
    def __init__(self, engine: Any, envs: int) -> None: ...
    def run(
        self,
        pacer: Pacer,
        batch_size: int,
        in_rounds: bool = False,
        listener: Callable[[Any], None] | None = None,
    ) -> int: ...
    def collect(self) -> int: ...
    def act(self, envs: list[int]) -> int: ...
    def ask(self, policy: Callable[..., Any], observations: Any, rows: Rows) -> Any: ...
    def wait_for_rows(self, count: int, longest: float) -> int: ...
