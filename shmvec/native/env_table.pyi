from collections.abc import Callable, Mapping, MutableSequence
from typing import Any, Literal, NamedTuple, final

import numpy as np

from shmvec.native.actions import ActionSplitter
from shmvec.native.codec import Codec
from shmvec.native.control_block import ControlBlock, Op, Phase
from shmvec.native.replies import Outcome, Restart
from shmvec.native.slots import SlotRing
from shmvec.native.totals import Totals
from shmvec.native.worker_loop import WorkerLoop

class EnvStatus(NamedTuple):
    op: Op | None
    in_episode: bool
    has_backup: bool
    charges: int
    in_a_row: int
    restarting: bool
    needs_recipe: bool
    new_seed: int

class Activity(NamedTuple):
    replies: int
    env: int
    op: Op
    phase: Phase

@final
class EnvTable:
    replays: dict[int, dict[Any, Any]]
    seeds: dict[int, list[int]]
    totals: Totals
    recovery: Any
    def __init__(
        self,
        block: ControlBlock,
        shares: list[list[int]],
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
    @property
    def closed(self) -> bool: ...
    def step(
        self,
        actions: Any,
        envs: list[int] | None = None,
        rows: list[int] | None = None,
        skipped: set[int] | None = None,
    ) -> list[Any]: ...
    def send(self, commands: dict[int, Any], rows: list[int] | None = None) -> None: ...
    def wait(self, which: int | list[int] | None = None, timeout: float | None = None) -> bool: ...
    def take(
        self, envs: list[int] | None = None
    ) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any, Mapping[int, Restart]]: ...
    def take_each(self, inbox: MutableSequence[Outcome], envs: list[int] | None = None) -> None: ...
    def cancel(self, envs: list[int] | None = None) -> None: ...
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
            "restarting",
            "steppable",
        ],
        which: int | list[int] | None = None,
    ) -> list[int]: ...
    def await_cancelled(self, envs: list[int] | None) -> None: ...
    def refuse_in_rollout(self) -> None: ...
    def failed_envs(self) -> list[int]: ...
    def report_of(self, env: int) -> tuple[int, Any]: ...
    def take_unheard(self) -> dict[int, Any]: ...
    def status(self, env: int) -> EnvStatus: ...
    def activity(self, worker: int) -> Activity | None: ...
    def last_good(self, env: int) -> Any: ...
    def ending_of(self, env: int) -> tuple[Any, ...] | None: ...
    def doom_worker(self, worker: int) -> None: ...
    def revive(self, worker: int, envs: list[int]) -> None: ...
    def has_abandoned(self, worker: int) -> bool: ...
    def settle(
        self, verdicts: list[Any], delay: float, dead_worker: int | None, overdue: int | None
    ) -> None: ...
