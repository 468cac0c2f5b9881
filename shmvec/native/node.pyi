from typing import Any

from shmvec.spaces import layout

class Node:
    def __init__(self, plan: layout.Node, key: Any = None) -> None: ...
