from typing import Any

from shmvec.spaces.layout import BatchLayout

class ActionSplitter:
    def __init__(self, layout: BatchLayout) -> None: ...
    def check(self, action: Any, env: int) -> None: ...
