"""The progress bar that the command line and `evaluate` show."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Shows a progress bar, and yields a function that is told how much of `total` is done.

    The bar is drawn only on a terminal, and at most ten times a second. No thread refreshes it,
    because a thread would disturb timings and make forking unsafe.
    """
    from rich.console import Console  # imported late: rich takes longer to import than shmvec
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
