"""Lets a class that an env's constructor has generated reach processes that have built no env.

Grid2Op, for example, makes the classes of its spaces for the map that it loads, and adds them to a
module. Pickle names a class by its module, where another process would not find it. So such a class
travels with its definition, and a process that lacks it adds it to the same module.
"""

import contextlib
import functools
import importlib
import inspect
import os
import pickle
import pkgutil
import re
import sys
from collections.abc import Callable
from typing import Any

_NEVER_GENERATE = {"gymnasium", "numpy", "shmvec", *sys.stdlib_module_names}

# The classes that this process has added to their modules, each with its pickled definition and its
# origin. The origin is the id of the workers' parent, which tells one vector env from another.
received: dict[type, tuple[bytes, int]] = {}


def with_definition(value: Any, dumps: Callable[[Any], bytes]) -> Any:
    """A reducer for a class that may have been generated. `dumps` must be built on cloudpickle."""
    if not isinstance(value, type) or value.__module__.partition(".")[0] in _NEVER_GENERATE:
        return None
    module, name = sys.modules.get(value.__module__), value.__qualname__
    if module is None or vars(module).get(name) is not value or _is_in_source(module, name):
        return None
    del vars(module)[name]  # cloudpickle gives the definition of a class that it cannot find
    try:
        return _find_or_add, (module.__name__, name, dumps(value), os.getppid())
    except Exception:  # the class may well exist in the other process
        return None
    finally:
        vars(module)[name] = value


def as_received(value: Any) -> Any:
    """A reducer that passes a received class on, since a restarted worker lacks it too."""
    if isinstance(value, type) and value in received:
        return _find_or_add, (value.__module__, value.__qualname__, *received[value])
    return None


def as_replaced(value: Any) -> Any:
    """A reducer for a class whose place in its module another one has taken, being generated later.

    The receiver gets whichever class it has under that name.
    """
    module = sys.modules.get(value.__module__) if isinstance(value, type) else None
    present = module and vars(module).get(value.__qualname__)
    if isinstance(present, type) and present is not value:
        return pkgutil.resolve_name, (f"{value.__module__}:{value.__qualname__}",)
    return None


@functools.cache
def _is_in_source(module: Any, name: str) -> bool:
    """Whether importing the module surely defines the class."""
    with contextlib.suppress(OSError, TypeError):  # the module has no source
        return bool(re.search(rf"(?m)^class {re.escape(name)}\b", inspect.getsource(module)))
    return hasattr(module, "__file__") or module.__name__ == "__main__"


def _find_or_add(module_name: str, name: str, definition: bytes, origin: int) -> Any:
    try:
        names = vars(importlib.import_module(module_name))
    except ModuleNotFoundError:  # the module was generated too
        names = vars(sys.modules.setdefault(module_name, type(sys)(module_name)))
    # Another vector env's envs may have generated a different class under the same name.
    present = names.get(name)
    if not isinstance(present, type) or (present in received and received[present][1] != origin):
        names[name] = pickle.loads(definition)
        names[name].__module__ = module_name  # cloudpickle 2 drops it if a base class has the same
        received[names[name]] = definition, origin
    return names[name]
