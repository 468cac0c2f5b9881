import enum
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shmvec.spaces.layout import BatchLayout

class Flag(enum.IntEnum):
    TERMINATED = 0
    TRUNCATED = 1
    PRESENT = 2
    ALIVE = 3

class AgentDicts:
    def __init__(self, env: Any, layout: BatchLayout) -> None: ...
    @property
    def env(self) -> Any: ...
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any: ...
    def step(self, actions: Any) -> Any: ...

class AgentRows(AgentDicts):
    def __init__(
        self,
        env: Any,
        layout: BatchLayout,
        row_layout: BatchLayout,
        split: Callable[[Any], Iterable[Any]] | None,
    ) -> None: ...

def blank_row(layout: BatchLayout) -> Any: ...
def by_agent(agents: list[Any], batch: np.ndarray) -> list[dict[Any, np.ndarray]]: ...
