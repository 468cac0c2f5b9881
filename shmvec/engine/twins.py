"""The option `reset_ahead`: the engine's verbs for a batch whose rows have two envs each.

Row r has the envs r and `rows + r` of an engine without autoreset. One of the two is playing. The
other, the spare, resets meanwhile, and the outcome of its reset is kept here.

When the episode ends, the two envs swap. The spare is sent a REPEAT command that carries the rest
of the row's result: the reward, the flags and the info. The spare replies with that result and its
own first observation, so the engine reads the reply like any other.

What a row returns never depends on timing. A swap waits for the spare's reset, and so does a call
that must reach both envs.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MutableSequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.error import AlreadyPendingCallError
from gymnasium.vector import AutoresetMode

from shmvec.engine.commands import REPEAT, Call, Command, Reset
from shmvec.engine.engine import Engine, results_of_calls
from shmvec.engine.options import Options, checked_seed, derived_seed
from shmvec.engine.rollouts import Request, Rollout
from shmvec.engine.setup import Setup
from shmvec.errors import blame
from shmvec.native.control_block import Kind, Op
from shmvec.native.replies import Outcome, Restart
from shmvec.worker.calls import Description
from shmvec.worker.hosted_env import Adapter, EnvFn

SetUp = Callable[[list[Description]], Setup]


def open_engine(env_fns: Iterable[EnvFn], options: Options, adapter: Adapter, set_up: SetUp) -> Any:
    """Returns the engine for a front in lockstep: an Engine, or Twins with `reset_ahead`."""
    return (Twins if options.reset_ahead else Engine)(list(env_fns), options, adapter, set_up)


class _Swap(NamedTuple):
    """A swap that is due, and waits for the spare's reset."""

    last_step: Outcome | None  # the ended episode's last step; None with next-step autoreset
    target: int | None  # in a rollout, the row of it that the observation goes into


class Twins:
    """Stands in for an Engine in lockstep. Its verbs take rows where the Engine's take envs."""

    def __init__(
        self, env_fns: list[EnvFn], options: Options, adapter: Adapter, set_up: SetUp
    ) -> None:
        def set_up_both(descriptions: list[Description]) -> Setup:
            setup = set_up(descriptions[: self._rows])
            if setup.autoreset == AutoresetMode.DISABLED:
                raise ValueError("reset_ahead swaps envs at an autoreset, and that is disabled")
            self._same_step = setup.autoreset == AutoresetMode.SAME_STEP
            return replace(setup, autoreset=AutoresetMode.DISABLED, lockstep=False)

        self._rows = len(env_fns)
        self._playing = list(range(self._rows))
        self._command = "reset"  # the kind of command that was sent last
        self._inbox: deque[Outcome] = deque()  # see `_advance`
        self._prepared: dict[int, Outcome] = {}  # the outcome of each spare's reset, by env
        # The next four dicts are keyed by row.
        self._targets: dict[int, int] = {}
        self._swaps: dict[int, _Swap] = {}  # the swaps that are waiting for the spare
        # The error of a spare's reset. It is put here only when the row needs that spare.
        self._errors: dict[int, Outcome] = {}
        self._restarts: dict[int, Restart] = {}
        self._engine = Engine(env_fns * 2, options, adapter, set_up_both)
        self._table = self._engine._table
        self.processes, self.close = self._engine.processes, self._engine.close

    @property
    def worker_pids(self) -> tuple[int, ...]:
        pids = self._engine.worker_pids
        return tuple(pids[env] for env in self._playing)

    def stats(self) -> dict[str, np.ndarray]:
        return {name: each.reshape(2, -1).sum(0) for name, each in self._engine.stats().items()}

    def step(self, actions: Any, rows: list[int] | None = None, targets: Any = None) -> list[Any]:
        if rows is None:
            self._check_idle()
            rows = list(range(self._rows))
        envs = [self._playing[row] for row in rows]
        self._table.await_cancelled(envs)  # a cancelled step may still end its episode
        ended = self._engine.find("ended", envs)
        self._command, self._restarts = "step", {}
        self._targets.update(zip(rows, targets or (), strict=False))
        columns = self._engine.step(actions, envs, targets, skipped=set(ended))
        for row in map(self._row_of, ended):
            self._swaps[row] = _Swap(None, self._targets.get(row))
        self._advance()
        return columns

    def send(self, commands: Mapping[int, Command | Reset | Call], targets: Any = None) -> None:
        if targets is None:
            self._check_idle()
        calls = {row: each for row, each in commands.items() if isinstance(each, Call)}
        resets = {row: each for row, each in commands.items() if isinstance(each, Reset)}
        seeds = {row: checked_seed(row, each.seed) for row, each in resets.items()}
        self._command, self._restarts = "call" if calls else "reset", {}
        self._call_spares({row: call for row, call in calls.items() if call.replay_key is not None})
        # A reset starts both envs of its row anew. If it has a seed, the row's first env plays.
        for row, seed in seeds.items():
            self._engine.cancel([self._spare_of(row)])
            self._prepared.pop(self._spare_of(row), None)
            self._playing[row] = self._playing[row] if seed is None else row
        self._engine.send({self._playing[row]: each for row, each in commands.items()}, targets)
        for row, seed in seeds.items():
            self._prepare(row, None if seed is None else derived_seed(seed, 0))

    def wait(self, which: int | list[int] | None = None, timeout: float | None = None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        in_time = self._engine.wait(0, timeout)
        while True:
            self._advance()
            ready, pending = self.find("ready"), self.find("pending")
            if isinstance(which, list):
                lacking = len({*which}.intersection(pending).difference(ready))
            else:
                lacking = min(len(pending), self._rows if which is None else which) - len(ready)
            if lacking <= 0 or self.find("error"):
                return True
            if not in_time:
                return False
            # Each row that is still awaited has a command in the engine: the command of its playing
            # env, or the reset of its spare.
            count, left = len(ready) + lacking, deadline - time.monotonic()
            in_time = self._engine.wait(count, max(0.0, left)) and left > 0

    def take(self, rows: list[int] | None = None) -> tuple[Any, ...]:
        try:
            for row in self.find("error", 1):
                if row in self._errors:
                    raise self._errors[row].value
                self._engine.take([self._playing[row]])
            *batch, restarts = self._engine.take(list(self._playing))
        except Exception as error:
            self._drop()
            raise self._by_row(error)  # noqa: B904
        return *batch, {**restarts, **self._restarts}

    def take_each(self, inbox: MutableSequence[Outcome], rows: list[int] | None = None) -> None:
        envs = self._playing if rows is None else [self._playing[row] for row in rows]
        outcomes = [
            self._errors.pop(row) for row in self.find("error", rows) if row in self._errors
        ]
        self._engine.take_each(outcomes, envs)
        for each in outcomes:
            each.env = self._row_of(each.env)
            if each.kind == Kind.ERROR:
                self._by_row(each.value)
            inbox.append(each)

    def cancel(self, rows: list[int] | None = None) -> None:
        """Drops the outcomes of all rows, since they are in lockstep. With `[]` it drops none."""
        if rows != []:
            self._table.refuse_in_rollout()
            self._drop()

    def find(self, condition: Any, which: int | list[int] | None = None) -> list[int]:
        inner: Any = condition if condition in ("ready", "error") else "pending"
        rows = [*self._errors, *map(self._row_of, self._engine.find(inner, self._playing))]
        if inner == "pending":
            rows = [*rows, *self._swaps] if condition in ("pending", self._command) else []
        return [*filter({*which}.__contains__, rows)] if isinstance(which, list) else rows[:which]

    def rollout(self, request: Request) -> tuple[Rollout, Any]:
        self._check_idle()
        try:
            return self._engine._rollouts.run(self, self._playing, request)
        finally:
            self._drop()

    def _advance(self) -> None:
        """Takes the outcomes that no front gets directly, and makes each swap whose spare is ready.

        These are the outcomes of the spares and, with same-step autoreset, of steps that have ended
        an episode. An outcome leaves the inbox only once it has been dealt with, so Ctrl-C cannot
        lose it.
        """
        engine, ready = self._engine, self._engine.find("ready")
        taken = [env for env in ready if self._playing[self._row_of(env)] != env]
        if self._same_step:
            taken += {*engine.find("ended", engine.find("step", ready))} - {*engine.find("error")}
        engine.take_each(self._inbox, taken)
        while self._inbox:
            outcome, row = self._inbox[0], self._row_of(self._inbox[0].env)
            if outcome.op == Op.STEP:
                self._swaps[row] = _Swap(outcome, self._targets.get(row))
            elif outcome.op == Op.RESET:
                self._prepared[outcome.env] = outcome
            self._inbox.popleft()
        for row in list(self._swaps):
            self._swap(row)

    def _swap(self, row: int) -> None:
        spare = self._spare_of(row)
        first = self._prepared.pop(spare, None)
        if first is not None and first.kind == Kind.ERROR:
            if last := self._swaps.pop(row).last_step:
                ending = last.value, last.reward, last.terminated, last.truncated, last.info
                first.ending = ending if last.kind == Kind.RESULT else None
            self._errors[row] = first
        # If the spare has been restarted, the episode that it had prepared is gone.
        elif first is None or self._engine.find("restarting", [spare]):
            self._prepare(row, None)
        else:
            last, target = self._swaps.pop(row)
            self._playing[row] = spare
            result = REPEAT._replace(argument=self._result(row, last, first.info))
            self._engine.send({spare: result}, None if target is None else [target])
            self._prepare(row, None)

    def _result(self, row: int, last: Outcome | None, info: dict[str, Any]) -> tuple[Any, ...]:
        """Returns the result that the spare is to give along with its first observation.

        The result holds the reward, the two flags, the info, and whether the step is LOST.
        """
        if last is None:
            return None, False, False, info, False
        info = {"final_obs": last.value, "final_info": last.info, **info}
        if last.restart is not None:
            self._restarts[row] = last.restart
            last.restart.tell(info)
        return last.reward, last.terminated, last.truncated, info, last.kind == Kind.LOST

    def _prepare(self, row: int, seed: int | None) -> None:
        """Sends the row's spare a reset, unless the spare is resetting or has been reset."""
        spare = self._spare_of(row)
        if spare not in self._prepared and not self._engine.find("pending", [spare]):
            self._engine.send({spare: Reset(seed, {})})

    def _call_spares(self, calls: dict[int, Call]) -> None:
        spares = {self._spare_of(row): call for row, call in calls.items()}
        while busy := self._engine.find("pending", list(spares)):
            self._engine.wait(busy)
            self._advance()
        try:
            if spares:
                self._engine.send(spares)
                results_of_calls(self._engine, list(spares))
        except Exception as error:
            raise self._by_row(error)  # noqa: B904

    def _check_idle(self) -> None:
        self._table.refuse_in_rollout()
        if self.find("pending", 1):
            message = f"a call to {self._command} is still pending. After Ctrl-C, reset() drops it"
            raise AlreadyPendingCallError(message, self._command)

    def _drop(self) -> None:
        self._swaps, self._errors, self._targets = {}, {}, {}
        self._inbox.clear()
        self._engine.cancel(self._playing)

    def _by_row(self, error: Exception) -> Exception:
        return blame(error, self._row_of(error.env_id)) if hasattr(error, "env_id") else error

    def _row_of(self, env: int) -> int:
        return env % self._rows

    def _spare_of(self, row: int) -> int:
        return (self._playing[row] + self._rows) % (2 * self._rows)
