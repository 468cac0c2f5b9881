from typing import Any

import numpy as np

from shmvec.native.codec import Codec
from shmvec.native.env_table import Dispatcher

class Collector:
    def __init__(self, dispatcher: Dispatcher, codec: Codec, smallest_view: int) -> None: ...
    def batch(
        self, envs: list[int] | None = None, merge: bool = True
    ) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]: ...
    def single(self, env: int) -> tuple[Any, float, bool, bool, dict[str, Any]]: ...
    def last_good(self, env: int) -> list[Any]: ...
