from collections.abc import Callable
from typing import Any, final

import numpy as np

from shmvec.native.codec import Codec
from shmvec.native.env_table import EnvTable
from shmvec.native.info_store import InfoStore
from shmvec.native.memory import Memory
from shmvec.spaces.layout import LayoutNode

@final
class Columns:
    done: np.ndarray
    sent: np.ndarray
    infos: InfoStore
    starts: np.ndarray
    actions: list[np.ndarray]
    extras: dict[str, np.ndarray]
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    lost: np.ndarray
    valid: np.ndarray
    def __init__(
        self,
        envs: int,
        codec: Codec,
        memory: Memory | None,
        action_leaves: list[LayoutNode],
        reward_shape: tuple[int, ...] | None,
        sizes: list[int] | None,
    ) -> None: ...
    def observations_at(self, places: np.ndarray) -> Any: ...
    def all_observations(self, codec: Codec, owner: Any) -> Any: ...
    def store_extras(
        self, to_arrays: Callable[[Any], Any], cells: np.ndarray, arrays: dict[str, Any]
    ) -> None: ...
    def take_reply(self, table: EnvTable, row: int) -> int: ...
