from typing import Any, final

from shmvec.spaces.layout import BatchLayout

@final
class ActionSplitter:
    def __init__(self, layout: BatchLayout, keyless: bool = False) -> None: ...
    def check(self, action: Any, env: int) -> None: ...
