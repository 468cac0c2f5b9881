from collections.abc import Callable
from typing import Any, final

import numpy as np

def grayscale(keep_dim: bool, otherwise: Callable[[Any], Any], frame: Any) -> Any: ...

@final
class Shrinker:
    def __call__(self, frame: Any) -> np.ndarray | None: ...

def plan_shrinker(source: tuple[int, ...], target: tuple[int, int]) -> Shrinker | None: ...
