from collections.abc import Callable
from typing import Any, final

import numpy as np

@final
class Rows:
    env_ids: np.ndarray
    steps: np.ndarray
    starts: np.ndarray
    trials: np.ndarray | None
    def __init__(
        self,
        env_ids: np.ndarray,
        steps: np.ndarray,
        starts: np.ndarray,
        trials: np.ndarray | None = None,
        infos: dict[str, Any] | Callable[[], dict[str, Any]] | None = None,
    ) -> None: ...
    @property
    def infos(self) -> dict[str, Any]: ...
    def keep(self, **arrays: Any) -> None: ...
    def __len__(self) -> int: ...
