from typing import Any, final

from shmvec.spaces.layout import BatchLayout

@final
class ActionSplitter:
    def __init__(
        self, layout: BatchLayout, keyless: bool = False, sizes: list[int] | None = None
    ) -> None: ...
    def check(self, action: Any, env: int) -> None: ...
