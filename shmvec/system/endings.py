"""Ending a program: signals that ask it to stop, and the exit code that it ends with."""

import contextlib
import math
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from shmvec.native.syscalls import fail_at_exit
from shmvec.system.host import host
from shmvec.system.stdlib import finalizer

_TIMER_SLACK = 0.05  # a timer and the clock may disagree by one of the system's ticks


class StopRequests:
    """In a `with` block on the main thread, Ctrl-C, SIGTERM and the like only set `requested`.

    `requested` is the number of the first signal that came, or 0. A signal that was being ignored,
    as under nohup, stays ignored.
    """

    def __init__(self) -> None:
        self.requested = 0
        self._grace = 0.0
        self._deadline = math.inf
        self._handlers = contextlib.ExitStack()

    @property
    def exit_code(self) -> int:
        """The code that a shell reports when this signal ends a program; 0 if no signal came."""
        return self.requested and 128 + self.requested

    def __enter__(self) -> "StopRequests":
        for number in host.STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                self._handle(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        self._handlers.close()

    @contextlib.contextmanager
    def enforced_after(
        self, seconds: float, then: Callable[[], Any] = lambda: None
    ) -> Iterator[None]:
        """Ends the block if it is still running `seconds` after a request, as when an env hangs.

        In that case it calls `then`.
        """
        try:
            self._grace = seconds
            yield
        except KeyboardInterrupt:
            if not self.requested:
                raise
            self._grace = 0
            then()
        finally:
            self._grace = 0

    def _note(self, number: int, frame: object) -> None:
        if not self.requested:
            self.requested = number
            if self._grace:
                self._deadline = time.monotonic() + self._grace
                self._handlers.callback(host.signal_after(self._grace, self._note))
        elif self._grace and time.monotonic() >= self._deadline - _TIMER_SLACK:
            raise KeyboardInterrupt

    def _handle(self, number: int, handler: Callable[[int, object], None]) -> None:
        self._handlers.callback(signal.signal, number, signal.signal(number, handler))


def exit_with_failure() -> None:
    """Makes 1 this process's exit code, whenever it ends. Its exit handlers still run."""
    if multiprocessing.parent_process() is None:
        fail_at_exit()
    else:  # a child of multiprocessing may end without finalising the interpreter
        finalizer(sys, lambda: exit_now(1), priority=-sys.maxsize)


def exit_now(code: int) -> NoReturn:
    """Ends the process without waiting for its threads."""
    try:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
    finally:
        os._exit(code & 0xFF)
