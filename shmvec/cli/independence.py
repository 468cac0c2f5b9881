"""For `bench`: whether envs that share a process give the results of separate processes."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shmvec.cli import common
from shmvec.cli.runs import Difference, OneProcess, Run
from shmvec.fronts.vector import ShmVectorEnv

_ENVS = 2
_FEWEST_STEPS, _MOST_STEPS = 3, 300
_LEAST_TIMEOUT = 3.0


def record_run(envs: Any, seconds: float) -> Run:
    run, deadline = Run(envs), time.monotonic() + seconds
    while len(run.actions) < (_MOST_STEPS if time.monotonic() < deadline else _FEWEST_STEPS):
        run.step(envs)
    return run


class Independence:
    """Tries two envs in one worker, where a crash or a hang cannot harm this process.

    `objection` says what went wrong there, if anything. `unknown` says why results could not be
    compared, if so. `slowest` is the longest that one env should take to build, reset or step.
    """

    def __init__(self, make: Callable[[], Any], seconds: float, slowest: float) -> None:
        self.objection: str | None = None
        self.unknown: str | None = None
        env_fns = [make] * _ENVS
        with _with_equal_generators(ShmVectorEnv, env_fns) as envs:
            run = record_run(envs, seconds)
        with _with_equal_generators(ShmVectorEnv, env_fns) as envs:
            unsteady = {found.path: found for found in run.repeat(envs)}
        if found := next((found for found in unsteady.values() if not found.in_info), None):
            self.unknown = f"{found} of two runs with the same seeds"
        try:
            with (
                common.quiet_logger(),
                _with_equal_generators(OneProcess, env_fns, _LEAST_TIMEOUT + 10 * slowest) as envs,
            ):
                changes = (found for found in run.repeat(envs) if found.path not in unsteady)
                self.objection = self._first(changes)
        except Exception as error:
            self.objection = common.one_line(error)

    def change(self, run: Run, envs: Any) -> str | None:
        """How the results of `envs` depart from `run`, which separate processes have made."""
        return self._first(found for found in run.repeat(envs) if not found.in_info)

    def _first(self, changes: Iterable[Difference]) -> str | None:
        found = list(changes)
        return f"{found[0]} from that of separate processes" if found and not self.unknown else None


def _with_equal_generators(make: Callable[..., ShmVectorEnv], *arguments: Any) -> ShmVectorEnv:
    np.random.seed(0)  # the workers' global generators follow from this one
    return make(*arguments)
