from collections.abc import Callable
from typing import Any

class Writer:
    def __init__(self, dumps: Callable[[Any], bytes]) -> None: ...
