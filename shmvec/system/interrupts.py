"""Keeps a second Ctrl-C from cutting short the cleaning up after the first."""

import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from shmvec.native.syscalls import replace_python_handler


class Interrupts:
    """In a `with` block, once a signal's handler has raised, later signals wait for its end.

    So an `except` or `finally` clause that the first one has led to runs to its end. Off the main
    thread, where no handler runs, the block changes nothing.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._waiting: dict[int, None] = {}  # the signals that have come, as an ordered set
        self._is_holding = False
        # Identifies the frame that has the block, without keeping its variables alive.
        self._frame: tuple[int, Any] | None = None

    def __enter__(self) -> "Interrupts":
        self._frame = id(frame := sys._getframe(1)), frame.f_code
        if threading.current_thread() is threading.main_thread():
            for number in range(1, signal.NSIG):
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    replace_python_handler(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_holding = True
        try:
            self._put_back()
        finally:
            self._frame = None
            self._deliver()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Within the block of this object: makes all signals wait until this inner block ends."""
        self._is_holding = True
        try:
            yield
        finally:
            self._is_holding = False
            self._deliver()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # The stack shows whether the block still runs. A flag would stay set for ever if the first
        # interrupt came just as `__exit__` was starting.
        stack = (each for each, _ in traceback.walk_stack(sys._getframe()))
        if not any((id(each), each.f_code) == self._frame for each in stack):
            self._put_back()
        elif self._is_holding:
            self._waiting[number] = None
            return
        try:
            self._handlers[number](number, frame)
        except BaseException:
            self._is_holding = True
            raise

    def _put_back(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._handle:  # else the block has set its own
                replace_python_handler(number, handler)

    def _deliver(self) -> None:
        numbers, self._waiting = self._waiting, {}
        for number in numbers:
            self._handle(number, sys._getframe())
