"""Lets `breakpoint()` in a worker use the caller's terminal."""

import contextlib
import fcntl
import os
import select
import sys
from types import FrameType
from typing import Any

from shmvec.native.process_table import ProcessTable


def offer_debugger(table: ProcessTable, worker: int, caller: int, lock: int) -> None:
    """Makes `breakpoint()` in this worker start pdb on the caller's terminal.

    If the user has chosen another debugger, or none, that choice stands. `lock` is the descriptor
    of a file that all workers share, and lock to take turns at the terminal.
    """

    turns: list[_Turn] = []

    def hook(*_: Any, **__: Any) -> None:
        if chosen := os.environ.get("PYTHONBREAKPOINT"):
            if chosen != "0":
                sys.__breakpointhook__()
            return
        while turns:  # the user has stepped onto another breakpoint()
            turns.pop().end()
        turns.append(_Turn(table, worker, caller, lock))
        _debugger(turns[0]).set_trace(sys._getframe(1))

    # A snapshot's copy has the hook of another worker.
    is_ours = getattr(sys.breakpointhook, "__module__", None) == __name__
    if sys.breakpointhook is sys.__breakpointhook__ or is_ours:
        sys.breakpointhook = hook


class _Turn:
    """One worker's turn at the terminal. Other workers at a breakpoint wait for their own turns.

    No timeout runs for a worker while it has a turn or waits for one.
    """

    def __init__(self, table: ProcessTable, worker: int, caller: int, lock: int) -> None:
        self._table = table
        with contextlib.ExitStack() as stack:
            try:
                self._input = stack.enter_context(open("/dev/tty"))
                self.output = stack.enter_context(open("/dev/tty", "w", buffering=1))
                job = os.getpgid(caller)
                if os.tcgetpgrp(self._input.fileno()) != job:
                    raise OSError("the job runs in the background")
            except OSError as error:
                raise RuntimeError(
                    "breakpoint() in a worker needs a terminal, and this job has none. With "
                    "num_workers=0 the envs run in your own process, under any debugger"
                ) from error
            table.pause(worker, True)
            stack.callback(table.pause, worker, False)
            # The kernel drops the lock if this process dies. The lock is on a file and not on a
            # segment, because macOS cannot lock shared memory.
            fcntl.lockf(lock, fcntl.LOCK_EX)
            stack.callback(fcntl.lockf, lock, fcntl.LOCK_UN)
            # Only the foreground process group may read the terminal, so the worker joins that
            # group. While it is paused, the worker ignores the group's Ctrl-C.
            os.setpgid(0, job)
            stack.callback(os.setpgid, 0, 0)
            self.end = stack.pop_all().close

    def readline(self) -> str:
        """Returns the line that the user types, or "continue" once the envs are being closed."""
        while not self._table.stopping:
            if select.select([self._input], [], [], 0.1)[0]:
                return self._input.readline()
        return "continue\n"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._input, name)


def _debugger(turn: Any) -> Any:
    import pdb

    class Debugger(pdb.Pdb):
        """A pdb that ends the worker's turn at the terminal when it stops tracing."""

        def interaction(self, frame: FrameType | None, traceback: Any) -> None:
            try:
                super().interaction(frame, traceback)
            finally:
                if self.quitting or (self.stoplineno == -1 and not self.breaks):
                    turn.end()

        def dispatch_return(self, frame: FrameType, value: Any) -> Any:
            """Ends the turn when the env's code returns, so that other workers need not wait."""
            result = super().dispatch_return(frame, value)
            if frame.f_back and frame.f_back.f_globals.get("__package__") == "shmvec.worker":
                self.clear_all_breaks()
                self.set_continue()
                turn.end()
            return result

    return Debugger(stdin=turn, stdout=turn.output, nosigint=True)
