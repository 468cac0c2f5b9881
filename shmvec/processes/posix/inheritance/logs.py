"""Keeps the caller's log handlers from losing the records of a forked worker."""

import contextlib
import logging
import os
import queue
from functools import partial
from logging.handlers import QueueHandler, QueueListener
from typing import Any

from shmvec.system.paths import exclusively
from shmvec.system.stdlib import log_handlers


def share_late_files() -> None:
    """Runs in the caller, for each `FileHandler(mode="w", delay=True)` that has no file yet.

    Each process would empty that file at its own first record. Now only the first one does.
    """
    for handler in log_handlers():
        is_late = isinstance(handler, logging.FileHandler) and handler.stream is None
        if is_late and (names := vars(handler))["mode"] == "w":
            names.update(mode="a", _open=partial(_open, handler, _version(names["baseFilename"])))


def bypass_queues(found: list[Any]) -> None:
    """Runs in the guard. Hands the records for a QueueListener straight to its handlers.

    The listener's thread is gone, so a record would stay in this process's copy of the queue.
    """
    for listener in (each for each in found if issubclass(type(each), QueueListener)):
        if isinstance(listener.queue, queue.Queue | queue.SimpleQueue):
            for handler in log_handlers():
                if isinstance(handler, QueueHandler) and handler.queue is listener.queue:
                    vars(handler)["enqueue"] = listener.handle


def _open(handler: Any, old: tuple[int, int] | None) -> Any:
    stream = type(handler)._open(handler)
    with exclusively(stream):
        if old and _version(handler.baseFilename) == old:
            stream.truncate(0)
    return stream


def _version(path: str) -> tuple[int, int] | None:
    """Changes when the file is written. None if it does not exist, or has nothing to lose."""
    with contextlib.suppress(OSError):
        if (status := os.stat(path)).st_size:
            return status.st_mtime_ns, status.st_size
    return None
