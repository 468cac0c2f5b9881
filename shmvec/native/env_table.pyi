from collections.abc import Callable, MutableSequence
from typing import Any, NamedTuple, final

import numpy as np

from shmvec.native.actions import ActionSplitter
from shmvec.native.codec import Codec
from shmvec.native.control_block import ControlBlock, Op, Phase
from shmvec.native.replies import Reply
from shmvec.native.slots import SlotRing
from shmvec.native.worker_loop import Autoreset, WorkerLoop

class EnvStatus(NamedTuple):
    op: Op | None
    ended: bool
    broken: bool
    has_backup: bool

class Activity(NamedTuple):
    replies: int
    env: int
    op: Op
    phase: Phase

@final
class EnvTable:
    replays: dict[int, dict[str, Any]]
    def __init__(
        self,
        block: ControlBlock,
        shares: list[range],
        local: WorkerLoop | None,
        concurrency: int | None,
        dumps: Callable[[Any], bytes],
    ) -> None: ...
    def attach(
        self,
        splitter: ActionSplitter,
        codec: Codec,
        ring: SlotRing,
        autoreset: Autoreset,
        *,
        lockstep: bool,
        keep_backups: bool,
        merge_infos: bool,
    ) -> None: ...
    def close(self, reason: str) -> None: ...
    def send_steps(self, actions: Any, envs: list[int] | None) -> bool: ...
    def send(self, commands: dict[int, Any], delay: float) -> bool: ...
    def wait(self, count: int, seconds: float) -> bool | None: ...
    def wait_for_cancelled(self, seconds: float) -> bool | None: ...
    def take_batch(
        self, envs: list[int] | None
    ) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]: ...
    def take_each(self, inbox: MutableSequence[Reply]) -> None: ...
    def cancel(self, envs: list[int] | None) -> None: ...
    def begin_check(self) -> list[int]: ...
    def error_of(self, env: int) -> tuple[int, Any]: ...
    def command_of(self, env: int) -> Any: ...
    def last_good(self, env: int) -> list[Any]: ...
    def lose_worker(self, worker: int, share: range) -> None: ...
    def recover(
        self,
        plans: dict[int, Any],
        commands: dict[int, Any],
        delay: float,
        dropped: list[int],
        broken: list[int],
    ) -> None: ...
    @property
    def closed(self) -> bool: ...
    @property
    def outstanding(self) -> int: ...
    @property
    def pending(self) -> str | None: ...
    def status(self, env: int) -> EnvStatus: ...
    def activity(self, worker: int) -> Activity | None: ...
    def envs_with(self, op: Op) -> list[int]: ...
    def ready_envs(self, count: int) -> list[int]: ...
    def steppable_envs(self) -> list[int]: ...
