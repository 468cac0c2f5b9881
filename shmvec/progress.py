"""The progress bar of the commands and of `evaluate`."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Gives a function to tell how much is done. It draws only on a terminal, ten times a second.

    There is no refresh thread, which would disturb timing and make forking unsafe.
    """
    from rich.console import Console  # these take longer to import than shmvec does
    from rich.progress import Progress

    console = Console(file=sys.stderr)
    console.quiet = not console.is_terminal  # an older rich ends even a disabled bar with a newline
    with Progress(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    ) as bar:
        task, due = bar.add_task(title, total=total), 0.0

        def report(done: float) -> None:
            nonlocal due
            if (now := time.monotonic()) >= due:
                due = now + 0.1
                bar.update(task, completed=done, refresh=True)

        yield report
