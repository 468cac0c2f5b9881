from collections.abc import Callable
from typing import Any, final

import numpy as np

from shmvec.native.codec import Codec
from shmvec.native.env_table import EnvTable
from shmvec.native.pacer import Pacer
from shmvec.native.schedule import Schedule
from shmvec.spaces.layout import LayoutNode

@final
class RolloutRun(Schedule):
    done: np.ndarray
    sent: np.ndarray
    actions: list[np.ndarray]
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    lost: np.ndarray
    def __init__(
        self,
        table: EnvTable,
        codec: Codec,
        action_leaves: list[LayoutNode],
        steps: int,
        reward_shape: tuple[int, ...] | None,
    ) -> None: ...
    def fill(
        self,
        first_commands: dict[int, Any],
        policy: Callable[..., Any],
        to_arrays: Callable[[Any], Any],
        pacer: Pacer,
        batch_size: int,
        listener: Callable[[RolloutRun], None] | None,
    ) -> None: ...
    def observations_at(self, cells: np.ndarray) -> Any: ...
    def all_observations(self, codec: Codec) -> Any: ...
    def infos_at(self, cells: np.ndarray, thrifty: bool = False) -> dict[str, Any]: ...
