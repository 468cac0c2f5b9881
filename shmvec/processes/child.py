"""What a worker's process does on every system: it runs its program, and reports failures."""

import contextlib
import os
import traceback
from collections.abc import Iterator

from shmvec.native.process_table import ProcessTable
from shmvec.processes.closing import Shutdown
from shmvec.system.endings import exit_now
from shmvec.system.limits import limit_behind


class BecameSnapshot(BaseException):
    """Is raised in a snapshot's new process, with its number, to leave the program's calls.

    If its copies went on from within those calls, each snapshot of a copy would deepen the stack.
    """


@contextlib.contextmanager
def starting(table: ProcessTable, worker: int) -> Iterator[None]:
    """Wraps a worker's start. An error in the block ends the process.

    The error is first written into the process table, for the caller to read.
    """
    try:
        yield
    except Exception as error:
        table.write_note(worker, cause_of_failure(error))
        os._exit(1)


def run_program(shutdown: Shutdown) -> None:
    """Runs the worker's program, and closes the program however the run ends."""
    assert shutdown.program is not None
    own_pid = os.getpid()
    try:
        shutdown.program.run()
    except BecameSnapshot:
        raise
    except BaseException as error:
        code = _exit_code(error)
    else:
        return shutdown.run()
    try:
        # Another pid means that an env has forked. That child must close nothing.
        if os.getpid() == own_pid:
            shutdown.run()
    finally:
        exit_now(code)


def cause_of_failure(error: BaseException) -> str:
    if "bootstrapping phase" in str(error):  # multiprocessing's words for an unguarded script
        return (
            "It could not start: it imports your script, and that made envs again. Create them "
            'under `if __name__ == "__main__":`'
        )
    cause = limit_behind(error) or "".join(traceback.format_exception(error))
    return f"It could not start: {cause}"


def _exit_code(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    traceback.print_exception(error)
    return 1


def tidy_stack(text: str) -> str:
    """Cuts faulthandler's output down to the frames of the worker's program and what it called."""
    frames = [line for line in text.splitlines() if line.startswith('  File "')]
    own = os.path.join("shmvec", "processes", "child.py")
    frames = frames[: next((i for i, line in enumerate(frames) if own in line), None)]
    return (
        "\n".join(["The worker's Python stack, most recent call first:", *frames]) if frames else ""
    )
