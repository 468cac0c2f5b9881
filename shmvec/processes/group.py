"""The seam to the operating system: all that the engine asks of whatever holds its envs."""

import signal
from collections.abc import Callable
from typing import NamedTuple, Protocol


class WorkerStatus(NamedTuple):
    restarts: int
    pid: int  # 0 until the process has started
    exit_code: int | None  # None while it runs; negative for a signal


class WorkerGroup(Protocol):
    """Some of an engine's workers. Every request may be repeated without harm."""

    workers: range

    def start(self) -> None: ...

    def status(self, worker: int) -> WorkerStatus: ...

    def ended_workers(self) -> list[int]:
        """Raises WorkerDiedError if the whole group is gone."""

    def last_words(self, worker: int) -> str:
        """What a worker has said about its end, if anything."""

    def kill(self, worker: int) -> None: ...

    def restart(self, worker: int) -> None:
        """Gives a worker that has ended a new process."""

    def stop(self, timeout: float) -> None:
        """Tells the workers to close their envs and exit."""

    def join(self, name: Callable[[int], str]) -> None:
        """After `stop`, returns when nothing is left. Logs how each worker ended, by `name`."""

    def disown(self) -> None:
        """In a forked copy of the caller, which must keep nothing of the group alive."""


class Program(Protocol):
    """What a worker's process runs. It holds numbered parts, which are closed at the end."""

    def run(self) -> None:
        """Returns when the process table says to stop."""

    def open_parts(self) -> list[int]:
        """Those that are neither closed nor being closed."""

    def running_part(self) -> int | None: ...

    def close_part(self, part: int) -> str | None:
        """Closes it if nobody has yet. Returns what went wrong, if anything."""


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
