"""`Snapshot`, and how the engine takes one and restores it."""

import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from gymnasium.error import AlreadyPendingCallError, ResetNeeded

from shmvec.engine.commands import Command
from shmvec.engine.workers import Workers
from shmvec.errors import SnapshotError, blame
from shmvec.native.control_block import Op
from shmvec.native.process_table import MAX_SNAPSHOTS
from shmvec.processes.kept import KeptProcesses
from shmvec.system.interrupts import Interrupts
from shmvec.system.platform import PORTABLE
from shmvec.worker.states import Restored, TakeSnapshot

_REMEDY = "If the env can set its own state, use set_state"


class Snapshot:
    """An env as it was at `ShmVectorEnv.snapshot`, which `restore` makes copies of.

    It is a sleeping process. That ends when you drop or close the snapshot, or with its vector env.
    A `with` block closes it at its end. It cannot be pickled, or be restored in another vector env.
    """

    def __init__(self, processes: KeptProcesses, number: int) -> None:
        self._processes, self._number = processes, number
        self._episode = False, False  # whether it has ended, and whether it is at its start
        self._free = weakref.finalize(self, processes.free_snapshot, number)

    @property
    def closed(self) -> bool:
        """Whether its process has been freed or has died, so that it cannot be restored."""
        return not (self._free.alive and self._processes.has_snapshot(self._number))

    def close(self) -> None:
        """Frees the snapshot. The copies that have been restored from it go on."""
        self._free()

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self, *memo: Any) -> "Snapshot":
        return self  # since it never changes

    __deepcopy__ = __copy__

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Snapshot is a process, and cannot be pickled")


class Snapshots:
    """Takes and restores an engine's snapshots. `call` is the engine's."""

    def __init__(self, workers: Workers, call: Callable[[Mapping[int, Command]], Any]) -> None:
        self._workers, self._table, self._call = workers, workers.table, call

    def take(self, row: int) -> Snapshot:
        table, processes = self._table, self._workers.processes
        self._check_can_fork(row)
        if table.carry is not None:
            raise AlreadyPendingCallError(
                "the last rollout has left steps under way, so the envs are further on than you "
                "have seen. Call rollout() without total_steps first",
                "rollout",
            )
        table.await_idle()  # a snapshot that Ctrl-C has cut short may still be under way
        if table.episode(row) is None:
            raise ResetNeeded(f"env {row} has no episode to copy: call reset() first")
        with Interrupts() as interrupts, interrupts.held():
            if (number := processes.reserve_snapshot()) is None:
                raise SnapshotError(
                    f"a vector env may have {MAX_SNAPSHOTS} snapshots at once, since each is a "
                    "process. Close or drop those that you no longer need"
                )
            snapshot = Snapshot(processes, number)
        try:
            snapshot._episode = table.episode(row) or snapshot._episode
            self._call({row: Command(Op.CALL, TakeSnapshot(number), "the snapshot")})
        except BaseException:
            snapshot.close()
            raise
        return snapshot

    def check(self, snapshot: Any, rows: list[int]) -> None:
        """Raises unless `restore` can make these rows copies of the snapshot."""
        if not isinstance(snapshot, Snapshot):
            raise TypeError(
                f"restore() takes a Snapshot, not a {type(snapshot).__name__}. To give each row "
                "its own, call restore(snapshot, row) for each"
            )
        if snapshot._processes is not self._workers.processes:
            raise ValueError("this snapshot belongs to another vector env")
        for row in rows:
            self._check_can_fork(row)
        if snapshot.closed:
            raise SnapshotError("this snapshot is closed, or its process has been killed")

    def restore(self, snapshot: Snapshot, seeds: Mapping[int, int | None]) -> None:
        """Gives each row in `seeds` a new process, which is a copy of the snapshot."""
        workers = self._workers
        self._table.await_idle()
        with Interrupts() as interrupts, interrupts.held():
            for row in seeds:
                workers.renew(workers.worker_of[row], snapshot._number)
                self._table.resume(row, *snapshot._episode)
        self._call({row: Command(Op.CALL, Restored(seed), "a copy") for row, seed in seeds.items()})

    def _check_can_fork(self, row: int) -> None:
        workers, worker = self._workers, self._workers.worker_of[row]
        self._table.find("pending", 0)  # raises if the envs are closed
        if sys.platform != "linux" or PORTABLE:
            cause = "snapshots need Linux: Windows cannot fork, and macOS cannot adopt a process"
        elif workers.rows < len(workers.worker_of):
            cause = "under reset_ahead its next episode is another env's, which a snapshot lacks"
        elif worker not in workers.processes.workers:
            cause = "it runs in your own process. Pass num_workers=None, without caller_steps"
        elif (count := len(workers.shares[worker])) > 1:
            cause = (
                f"its worker holds {count} envs, and a snapshot is a whole process. Pass "
                'num_workers=None, or to make_vec vector_kwargs={"num_workers": None}'
            )
        else:
            return
        raise blame(SnapshotError(f"env {row}: {cause}. {_REMEDY}"), row)
