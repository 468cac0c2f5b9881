from typing import Any

class Memory:
    size: int
    @staticmethod
    def map(descriptor: int, size: int) -> Memory: ...
    @staticmethod
    def borrow(exporter: Any) -> Memory: ...
