from typing import Any, NamedTuple, final

from shmvec.native.control_block import Op, Phase
from shmvec.native.records import EnvRecords
from shmvec.native.totals import Totals

class EnvStatus(NamedTuple):
    op: Op | None
    in_episode: bool
    has_backup: bool
    restarting: bool

class Activity(NamedTuple):
    replies: int
    env: int
    op: Op
    phase: Phase

@final
class History:
    charges: int
    failed_steps: int
    failed_resets: int
    seeds_used: int
    needs_new_seed: bool
    needs_recipe: bool
    is_ending_lost: bool
    replays: dict[Any, Any]
    def last_step(self) -> tuple[Any, ...] | None: ...

class EnvHistories(EnvRecords):
    histories: list[History]
    seeds: dict[int, list[int]]
    totals: Totals
    def __init__(self, shares: list[list[int]], rows: int, seeds: dict[int, list[int]]) -> None: ...
    def status(self, env: int) -> EnvStatus: ...
    def activity(self, worker: int) -> Activity | None: ...
    def report_of(self, env: int) -> tuple[Any, bool, int]: ...
    def take_unheard(self) -> dict[int, Any]: ...
    def doom_worker(self, worker: int) -> None: ...
    def has_abandoned(self, worker: int) -> bool: ...
    def revive(self, worker: int, envs: list[int]) -> None: ...
    def resume(self, env: int, ended: bool, at_start: bool) -> int: ...
    def settle(
        self, verdicts: list[Any], delay: float, dead_worker: int | None, overdue: int | None
    ) -> None: ...
