"""The methods of ShmVectorEnv that put rows at another state."""

import reprlib
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
from gymnasium.error import ResetNeeded

from shmvec.engine import REPEAT, REPEAT_WITH_INFO, Call, Snapshot, checked_seed, chosen_rows
from shmvec.errors import SnapshotError, WorkerDiedError, blame
from shmvec.fronts import conventions
from shmvec.fronts.lockstep import Lockstep

_OF_LAST_EPISODE = "final_obs", "_final_obs", "final_info", "_final_info"


class Historian(Protocol):
    """A wrapper that must know when a row's history breaks, whoever has called the vector env."""

    def _cut(self, rows: np.ndarray) -> None:
        """These rows, given as a mask, are about to leave their episodes."""

    def _go_on(self, rows: np.ndarray, observations: Any) -> None:
        """These rows are now in the middle of an episode, with their part of `observations`."""


class States(Lockstep):
    num_envs: int
    _historians: weakref.WeakSet[Historian]

    def snapshot(self, index: int) -> Snapshot:
        """Returns a `Snapshot` of env `index` as it is now, for `restore`.

        It is a fork of the env's process, so it has the wrappers and all random generators, and the
        env need not know of it. A vector env may have 1,024 snapshots at once.

        What a fork cannot copy is a `SnapshotError` that names it, and the env goes on unharmed: a
        thread, a timer, a socket, a pipe, a child process, an OpenGL or CUDA context, memory that
        the env shares, a compressed file that it writes, or a named file that is open for update.
        So are a worker with several envs, `reset_ahead`, batched envs, and any system but Linux.
        `set_state` is for those cases.

        From now on, a call in which the env or a copy would spoil another's file, or read what
        another has written since the snapshot, raises `SnapshotError`. So does one that starts a
        repeating timer. Copies take turns at their logs, so that what a call writes between two
        flushes stays in one piece. One that hangs in the middle of that holds up the others.
        """
        if np.ndim(index) or index is None:
            raise TypeError(f"snapshot() takes the number of one env, not {index!r}")
        return self._engine.snapshots.take(*self._chosen(index))

    def restore(
        self, snapshot: Snapshot, indices: Any = None, seed: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        """Makes rows copies of a snapshot. Returns the observations and infos of the whole batch.

        Given the same actions, each copy goes on bit for bit as the original did. If the snapshot's
        episode had ended, it is still ended. The infos are those that came with its observation.

        Sets of objects keep their order too. What no seed makes repeatable is not copied either:
        the clock, fresh entropy, the pid, a folder's listing, the addresses of new objects, and the
        moments at which Python collects garbage.

        Args:
            snapshot: From this vector env's `snapshot`. It can be restored any number of times.
            indices: A row's number, several, or None for all.
            seed: Makes the copies part ways. An integer gives row i `seed + i`, and a sequence has
                one for each of `indices`. It seeds ALE's generator, and all those of NumPy,
                `random` and torch in the copy's process.

        The env that a row had is closed. The files that it then removes stay until its snapshots
        and copies have ended. In a copy, `env_index()` gives the new row, but its open logs are
        still the original's. A copy that fails is restarted from its row's own factory. If a
        restarted env would empty a log that copies share, that is first renamed to NAME.copy-*.
        """
        rows = self._chosen(indices)
        seeds = dict(zip(rows, map(checked_seed, rows, conventions.seeds(seed, rows)), strict=True))
        self._engine.snapshots.check(snapshot, rows)
        return self._jump(rows, partial(self._engine.snapshots.restore, snapshot, seeds))

    def set_state(
        self, fn: Callable[[Any, Any], Any], states: Any, indices: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        """Has envs set their own states, on any system. Returns the whole batch, and no infos.

        Each row then counts as in the middle of an episode, and the next `step` or `rollout` starts
        from its new observation. What `fn` does not set stays, such as `TimeLimit`'s count. If
        this raises, other rows may have their new states, so set or reset them again.

        Args:
            fn: Is called as `fn(env, state)` in each env's process, as by `apply`, and within
                `reset_timeout`. It returns the new observation, as the outermost wrapper would.
            states: A sequence or an array, with one state for each of `indices`.
            indices: A row's number, several, or None for all.
        """
        rows = self._chosen(indices)
        conventions.check_call("set_state", "fn", fn, "env", "state")
        is_sequence = np.iterable(states) and not isinstance(states, str | bytes | Mapping)
        if not is_sequence or len(states := list(states)) != len(rows):
            raise ValueError(
                f"states must have a state for each of the {len(rows)} rows, and is "
                f"{reprlib.repr(states)}. For one row, pass [state]"
            )
        if not self._engine.has_been_reset():
            raise ResetNeeded("the envs have no episode: call reset() before set_state()")
        name = getattr(fn, "__name__", type(fn).__name__)
        calls = {
            row: Call(name, fn, (state,), is_users=True, sets_state=True)
            for row, state in zip(rows, states, strict=True)
        }
        return self._jump(rows, partial(self._engine.call, calls))

    def _chosen(self, indices: Any) -> list[int]:
        if self._batches:
            raise SnapshotError(
                "a batched env's rows cannot be copied or set one by one, so neither snapshots nor "
                "set_state work. Use apply"
            )
        return chosen_rows(indices, self.num_envs)

    def _jump(self, rows: list[int], move: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
        """Runs `move`, which puts `rows` at another state, and then gets the whole batch."""
        engine, moved = self._engine, np.isin(np.arange(self.num_envs), rows)
        if not self._announced:
            engine.cancel()
        engine.await_idle()
        for historian in self._historians:
            historian._cut(moved)
        move()
        engine.send({row: REPEAT_WITH_INFO if on else REPEAT for row, on in enumerate(moved)})
        engine.wait()
        observations, *_, infos, _ = engine.take()
        for row in engine.find("restarting", rows):
            raise blame(WorkerDiedError(f"env {row} has died just after it got its state"), row)
        moved[engine.find("ended")] = False
        for historian in self._historians:
            historian._go_on(moved, observations)
        self._observations = observations
        return observations, {key: infos[key] for key in infos if key not in _OF_LAST_EPISODE}
