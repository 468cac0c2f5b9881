from collections.abc import Callable, Mapping, MutableSequence
from typing import Any, final

import numpy as np

from shmvec.native.actions import ActionSplitter
from shmvec.native.codec import Codec
from shmvec.native.control_block import ControlBlock
from shmvec.native.failures import EnvHistories
from shmvec.native.replies import Outcome, Restart
from shmvec.native.slots import SlotRing
from shmvec.native.worker_loop import WorkerLoop

@final
class EnvTable(EnvHistories):
    recovery: Any
    salvage: Callable[[], Any] | None
    def __init__(
        self,
        block: ControlBlock,
        shares: list[list[int]],
        rows: int,
        local: WorkerLoop | None,
        concurrency: int | None,
        dumps: Callable[[Any], bytes],
        seeds: dict[int, list[int]],
    ) -> None: ...
    def attach(
        self,
        splitter: ActionSplitter,
        codec: Codec,
        ring: SlotRing,
        setup: Any,
        reward_shape: tuple[int, ...] | None,
        keep_backups: bool,
    ) -> None: ...
    def close(self, reason: str) -> None: ...
    def step(self, actions: Any, rows: list[int] | None = None) -> None: ...
    def send(self, commands: dict[int, Any], switched: list[int] | None = None) -> None: ...
    def prepare(self, spare_rows: list[int]) -> None: ...
    def wait(self, which: int | list[int] | None = None, timeout: float | None = None) -> bool: ...
    def take(
        self, rows: list[int] | None = None
    ) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any, Mapping[int, Restart]]: ...
    def take_each(self, inbox: MutableSequence[Outcome], rows: list[int] | None = None) -> None: ...
    def cancel(self, rows: list[int] | None = None) -> None: ...
    def await_idle(self) -> None: ...
    def await_unheard(self, rows: list[int]) -> None: ...
    def valid(self) -> np.ndarray: ...
    def failed_envs(self) -> list[int]: ...
    def last_good(self, env: int) -> Any: ...
