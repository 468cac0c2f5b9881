from collections.abc import Callable
from typing import Any, final

import numpy as np

@final
class Leaf:
    path: str
    def __init__(self, path: str, dtype: Any, shape: tuple[int, ...]) -> None: ...
    def conform(self, value: Any) -> np.ndarray: ...
    def prepare_write(self, column: Any, index: int, value: Any) -> Callable[[], None]: ...
