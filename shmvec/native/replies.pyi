from typing import Any, final

import numpy as np

from shmvec.native.codec import Codec
from shmvec.native.joins import BY_ROW as BY_ROW
from shmvec.native.records import EnvRecords
from shmvec.native.slots import SlotRing

@final
class Outcome:
    row: int
    op: int
    kind: int
    value: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    restart: Restart | None
    ending: tuple[Any, ...] | None
    steps: dict[int, tuple[Any, ...]] | None
    def __init__(self, row: int, op: int, value: Any, kind: int = ...) -> None: ...

@final
class Restart:
    cause: str
    lost: bool
    def __init__(self, cause: str, lost: bool) -> None: ...
    def tell(self, info: dict[Any, Any]) -> None: ...

@final
class ReplyReader:
    def __init__(
        self,
        table: EnvRecords,
        codec: Codec,
        ring: SlotRing,
        merging: bool,
        reward_shape: tuple[int, ...] | None,
    ) -> None: ...
    def valid(self) -> np.ndarray: ...
