"""Acts on a module that may not have been imported yet, without importing it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def on_import(name: str, act: Callable[[ModuleType], None]) -> Iterator[None]:
    """Calls `act(module)` now if the module is imported, or else when this block imports it."""
    if module := sys.modules.get(name):
        act(module)
        yield
        return
    sys.meta_path.insert(0, watcher := _Watcher(name, act))
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)


class _Watcher:
    """Lets the other finders find the module, and stands in for its loader once."""

    def __init__(self, name: str, act: Callable[[ModuleType], None]) -> None:
        self._name, self._act = name, act

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in finders)
        if spec := next(filter(None, specs), None):
            self._loader: Any = spec.loader
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: Any) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._act(module)
