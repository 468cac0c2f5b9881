from collections.abc import Callable
from typing import Any, final

def needs_pickle(value: Any) -> bool: ...

@final
class MessageWriter:
    def __init__(self, dumps: Callable[[Any], bytes]) -> None: ...
