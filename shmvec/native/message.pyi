from collections.abc import Callable
from typing import Any

def needs_pickle(value: Any) -> bool: ...

class MessageWriter:
    def __init__(self, dumps: Callable[[Any], bytes]) -> None: ...
