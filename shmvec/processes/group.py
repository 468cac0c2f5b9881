"""The seam to the operating system: all that the engine asks of whatever holds its envs."""

import signal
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

    def stack(self, worker: int) -> str:
        """Where a worker is now, and what may have put it there. Empty if it cannot say."""

    def is_paused(self, worker: int) -> bool:
        """Whether it waits for the user, which is no reason for a timeout."""

    def uptime(self) -> float:
        """A clock that may be half a second behind, but stands while the job is suspended."""

    def kill(self, worker: int) -> None: ...

    def restart(self, worker: int) -> None:
        """Gives a worker that has ended a new process."""

    def stop(self, timeout: float, bound: float) -> None:
        """Tells the workers to exit, with `timeout` seconds for each part and `bound` for all."""

    def join(self, names: "Names") -> None:
        """After `stop`, returns when nothing is left. Logs how each worker ended."""

    def disown(self) -> None:
        """Lets go without waiting, as a forked copy of the caller must."""


class Names(Protocol):
    """For the log."""

    def name(self, worker: int) -> str: ...

    def name_part(self, part: int) -> str: ...


class Program(Protocol):
    """What a worker's process runs. It holds numbered parts, which are closed at the end."""

    def run(self) -> None:
        """Returns when the process table says to stop."""

    def open_parts(self) -> list[int]:
        """Those that are neither closed nor being closed."""

    def running_part(self) -> int | None: ...

    def close_part(self, part: int) -> str | None:
        """Closes it if nobody has yet. Returns what went wrong, if anything."""

    def let_go(self) -> None:
        """Drops every reference to the parts that are closed."""


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
