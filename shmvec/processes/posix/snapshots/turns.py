"""Decides which of an env and its copies may write to their logs."""

import contextlib
import fcntl
import os
import threading
import time
from typing import Protocol

from shmvec.errors import SnapshotError
from shmvec.native.syscalls import flush_c_streams
from shmvec.system.segment import Descriptor

_PATIENCE = 30.0  # the seconds after which the process whose turn it is counts as stuck


class Writing(Protocol):
    def finish(self) -> None:
        """Completes the record that is under way."""


class Turns:
    """One lock serves all logs, since two envs could each wait for the other's if there were more.

    The vector env has one `lock` file, and an env and its copies lock one byte of it. So they hold
    up no other env, except a restarted one, which locks all bytes.

    A process that the env forks takes no turns, since it has no calls whose end would end them.
    """

    def __init__(self, lock: Descriptor) -> None:
        self._lock, self._among_threads = lock, threading.RLock()
        self._length_and_start = 1, os.getpid()
        self._unfinished: set[Writing] = set()  # the logs for which the lock is held
        self._refusal: str | None = None
        self.become_own()

    def become_own(self) -> None:
        self._owner = os.getpid()

    def include_all(self) -> None:
        """For a restarted env, whose factory may open a log that any env's copies have."""
        self._length_and_start = 0, 0

    def take(self, log: Writing) -> None:
        if self._owner == os.getpid():
            with self._among_threads:
                if not self._unfinished:
                    self._take_lock()
                self._unfinished.add(log)

    def end(self, log: Writing) -> None:
        if log in self._unfinished and self._owner == os.getpid():
            with self._among_threads:
                self._unfinished.discard(log)
                if not self._unfinished:
                    fcntl.lockf(self._lock.number, fcntl.LOCK_UN)

    def end_call(self) -> str | None:
        """Ends the turn. Returns why a write was refused, which the env may have ignored."""
        flush_c_streams()  # a full buffer would be written in the middle of a later record
        for log in list(self._unfinished):
            try:
                log.finish()
            except SnapshotError as error:
                self._refusal = str(error)
            self.end(log)
        refusal, self._refusal = self._refusal, None
        return refusal

    def _take_lock(self) -> None:
        deadline, at_once = time.monotonic() + _PATIENCE, fcntl.LOCK_EX | fcntl.LOCK_NB
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError, PermissionError):
                return fcntl.lockf(self._lock.number, at_once, *self._length_and_start)
            time.sleep(0.0001)
        self._refusal = (
            f"this env could not write to its log for {_PATIENCE:g} s, since its original or a "
            "copy was in the middle of a record. Flush the file after each record, or close it"
        )
        raise SnapshotError(self._refusal)
