"""What the caller sends to the keeper and the workers, and how they are started with it.

An inherited handle keeps its number. So the caller pickles everything once, with those numbers, and
each process down the chain passes the handles on.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from shmvec.system import windows
from shmvec.system.segment import Descriptor, Segment
from shmvec.system.stdlib import as_if_starting_a_process, interpreter_flags

_BARE = (
    "from importlib.util import find_spec, module_from_spec; "
    "sys.modules['shmvec'] = module_from_spec(find_spec('shmvec')); "
)


class Parcel(NamedTuple):
    """All that the keeper and the workers are started with, in parts that are pickled separately.

    The keeper unpickles only its own part, so it never imports the user's code.
    """

    for_keeper: bytes  # the process table, the number of workers and the limits on threads
    table: bytes
    preparation: bytes  # multiprocessing's data for a spawn: sys.path, sys.argv, the main module
    program: bytes
    handles: list[int]  # the handles that the pickled parts refer to

    @classmethod
    def open(cls, number: int) -> "Parcel":
        with contextlib.closing(Segment(windows.duplicate(number))) as segment:
            return pickle.loads(segment.read())


class _Inherited(NamedTuple):
    number: int

    def detach(self) -> int:
        return windows.duplicate(self.number)


class Packer:
    """Pickles the parts of a Parcel, in the caller.

    The Packer holds an inheritable copy of each handle that it has pickled.
    """

    def __init__(self) -> None:
        self._copies: dict[int, Descriptor] = {}

    @property
    def handles(self) -> list[int]:
        return [copy.number for copy in self._copies.values()]

    def share(self, number: int) -> int:
        """Makes a copy of the handle inheritable, and returns the copy's number."""
        if number not in self._copies:
            self._copies[number] = Descriptor(windows.duplicate(number, inheritable=True))
        return self._copies[number].number

    def dumps(self, value: Any) -> bytes:
        with as_if_starting_a_process(lambda number: _Inherited(self.share(number))):
            return pickle.dumps(value)

    def close(self) -> None:
        while self._copies:
            self._copies.popitem()[1].close()


def command_for(function: Callable[..., Any], *arguments: int, bare: bool = False) -> list[str]:
    """Returns the arguments that make a new interpreter call `function`, with this `sys.path`.

    With `bare`, the interpreter skips shmvec's `__init__`, whose imports take most of the time of a
    start.
    """
    path = [os.path.abspath(each) for each in sys.path if isinstance(each, str)]
    call = f"from {function.__module__} import {function.__name__} as run; run(*{arguments})"
    return [*interpreter_flags(), "-c", f"import sys; sys.path[:] = {path!r}; {_BARE * bare}{call}"]


def start(command: list[str], handles: list[int], **options: Any) -> "subprocess.Popen[bytes]":
    """Starts a process that inherits only `handles`, standard output and standard error."""
    startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(handles)})
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=1, stderr=2, startupinfo=startup, **options
    )
