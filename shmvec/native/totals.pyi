from typing import final

import numpy as np

@final
class Totals:
    def __init__(self, envs: int, rows: int) -> None: ...
    def columns(self) -> dict[str, np.ndarray]: ...
