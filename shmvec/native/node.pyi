from typing import Any, final

from shmvec.spaces import layout

@final
class CodecNode:
    def __init__(self, layout_node: layout.LayoutNode, key: Any = None, place: int = 0) -> None: ...
