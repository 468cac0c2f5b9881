from collections.abc import Callable
from typing import Any, final

import numpy as np

from shmvec.native.columns import Columns
from shmvec.native.env_table import EnvTable
from shmvec.native.pacer import Pacer
from shmvec.native.schedule import Schedule

@final
class RolloutRun(Schedule):
    columns: Columns
    carried: np.ndarray
    def __init__(
        self,
        table: EnvTable,
        columns: Columns,
        entries: int,
        new_carry: Callable[[], Columns],
        order: list[int],
    ) -> None: ...
    def fill(
        self,
        repeat: Any,
        policy: Callable[..., Any],
        to_arrays: Callable[[Any], Any],
        pacer: Pacer,
        batch_size: int,
        listener: Callable[[RolloutRun], None] | None,
    ) -> None: ...
    def hand_out(self) -> Any: ...
