from typing import Any

from shmvec.spaces.layout import Layout

class Splitter:
    def __init__(self, layout: Layout) -> None: ...
    def check(self, action: Any, env: int) -> None: ...
