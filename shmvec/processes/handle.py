"""The handles in `ShmVectorEnv.processes`."""

import time

from shmvec.processes.kept import KeptProcesses
from shmvec.system.resources import is_running


class WorkerProcess:
    """A worker's process, with the useful part of the interface of multiprocessing.Process.

    The worker is not the caller's child. After a restart, this handle stands for the worker's new
    process.
    """

    def __init__(self, group: KeptProcesses, worker: int) -> None:
        self.name = f"shmvec-worker-{worker}"
        self._group = group
        self._worker = worker

    @property
    def pid(self) -> int:
        """The process's id, or 0 while it is being started."""
        return self._group.status(self._worker).pid

    @property
    def exitcode(self) -> int | None:
        """The exit code: None while the process runs, and -N if signal N has ended it."""
        return self._group.status(self._worker).exit_code

    def is_alive(self) -> bool:
        """Whether the process runs."""
        return self.exitcode is None and is_running(self.pid)

    def join(self, timeout: float | None = None) -> None:
        """Waits for the process to end, or for `timeout` seconds."""
        start = time.monotonic()
        while self.exitcode is None and self._group.has_keeper():
            if timeout is not None and time.monotonic() - start >= timeout:
                return
            time.sleep(0.005)

    def terminate(self) -> None:
        """Ends the process with SIGTERM. Its envs are not closed."""
        self._group.end(self._worker, kill=False)

    def kill(self) -> None:
        """Ends the process with SIGKILL."""
        self._group.end(self._worker, kill=True)
