from typing import Any

from shmvec.spaces import layout

class CodecNode:
    def __init__(self, layout_node: layout.LayoutNode, key: Any = None, place: int = 0) -> None: ...
