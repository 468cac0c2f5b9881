"""Turns the option `context` into a start method, and deals with the side effects of forking."""

import multiprocessing
import os
import sys
import weakref
from typing import Any

from shmvec.system.opengl import has_used_opengl


class WithoutMain:
    """A `context` whose workers do not import the main module.

    The script then needs no `if __name__ == "__main__":`.
    """

    def get_start_method(self, allow_none: bool = False) -> str:
        return "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"


def start_method(context: Any) -> str:
    if isinstance(context, str):
        if context.lower() not in (methods := multiprocessing.get_all_start_methods()):
            raise ValueError(f"context must be None or one of this system's {methods}: {context!r}")
        return context.lower()
    # Without `allow_none`, asking would make the default start method final for the whole program.
    chosen = (context or multiprocessing).get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def inherits(context: Any) -> bool:
    """Whether the workers start with a copy of the caller's objects, and need not be sent any."""
    return start_method(context) == "fork"


def safer_start(method: str = "fork") -> str:
    """Returns advice on the start method to use where `method` hangs, to go into a sentence.

    On macOS, system libraries start threads in a forkserver too.
    """
    safer = "forkserver" if method == "fork" and sys.platform == "linux" else "spawn"
    return (
        f'pass context="{safer}" (to ShmVecEnv, start_method="{safer}"), with the script under '
        '`if __name__ == "__main__":`'
    )


def check_workers_can_render() -> None:
    """Raises RuntimeError if workers started in the default way would hang when they render."""
    if inherits(None) and has_used_opengl():
        raise RuntimeError(
            "this process has used OpenGL, so workers that are forked from it would hang when they "
            f'render. So {safer_start()}. If the envs use no OpenGL, pass context="fork"'
        )


# A forked child calls `disown()` on each object in this set, since the processes that the object
# controls still belong to the parent.
disowned_by_children = weakref.WeakSet[Any]()


def _disown_all() -> None:
    while disowned_by_children:
        disowned_by_children.pop().disown()


if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_disown_all)
