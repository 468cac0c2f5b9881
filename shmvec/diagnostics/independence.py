"""For `bench`: tests whether envs give the same results in one process as in separate ones."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shmvec.cli import common
from shmvec.diagnostics.runs import Difference, OneProcess, RandomRun
from shmvec.fronts.vector import ShmVectorEnv

_ENVS = 2
_FEWEST_STEPS, _USUAL_STEPS, _MOST_STEPS = 3, 300, 5000
_LEAST_TIMEOUT = 3.0


def record_run(envs: Any, seconds: float) -> RandomRun:
    """Makes a run of the usual number of steps, or longer if no second episode has begun by then.

    The run stops early once `seconds` have passed.
    """
    run, deadline = RandomRun(envs), time.monotonic() + seconds
    while len(run.actions) < (_USUAL_STEPS if run.has_second_episode else _MOST_STEPS):
        if len(run.actions) >= _FEWEST_STEPS and time.monotonic() > deadline:
            break
        run.step(envs)
    return run


class Independence:
    """Tries two envs in one worker, where a crash or a hang cannot harm this process.

    `objection` says what went wrong in that worker, or is None. `unknown` says why the results
    could not be compared, or is None. `slowest` is the longest that one env should take to build,
    reset or step, in seconds.
    """

    def __init__(self, make: Callable[[], Any], seconds: float, slowest: float) -> None:
        self.objection: str | None = None
        self.unknown: str | None = None
        env_fns = [make] * _ENVS
        began = time.monotonic()
        with _with_equal_generators(ShmVectorEnv, env_fns) as envs:
            # Under spawn, most of this time goes to starting Python, which `slowest` leaves out.
            start = time.monotonic() - began
            timeout = _LEAST_TIMEOUT + 10 * slowest + 3 * start
            run = record_run(envs, seconds)
        with _with_equal_generators(ShmVectorEnv, env_fns) as envs:
            unsteady = {found.path: found for found in run.repeat(envs)}
        if found := next((found for found in unsteady.values() if not found.in_info), None):
            self.unknown = f"{found} of two runs with the same seeds"
        try:
            with (
                common.quiet_logger(),
                _with_equal_generators(OneProcess, env_fns, timeout) as envs,
            ):
                changes = (found for found in run.repeat(envs) if found.path not in unsteady)
                self.objection = self._first(changes)
        except Exception as error:
            self.objection = common.one_line(error)
        self._steps, self._saw_an_end = len(run.actions), run.has_second_episode

    @property
    def verdict(self) -> str:
        """What the test has shown, as a sentence without its full stop."""
        if self.objection:
            return f"The env needs a process of its own. With two in one, {self.objection}"
        if self.unknown:
            return (
                f"No setting in which envs share a process is recommended, since {self.unknown}, "
                "and so nothing shows that sharing leaves the results as they are"
            )
        seen = f"In {self._steps} steps, two envs gave the same results in one process as in two"
        unseen = ". No episode ended in those steps, so raise --seconds before you share"
        return seen if self._saw_an_end else seen + unseen

    def change(self, run: RandomRun, envs: Any) -> str | None:
        """Says where the results of `envs` first differ from `run`, made by separate processes.

        Returns None if only infos differ, or if the env's results cannot be compared.
        """
        return self._first(found for found in run.repeat(envs) if not found.in_info)

    def _first(self, changes: Iterable[Difference]) -> str | None:
        found = list(changes)
        return f"{found[0]} from that of separate processes" if found and not self.unknown else None


def _with_equal_generators(make: Callable[..., ShmVectorEnv], *arguments: Any) -> ShmVectorEnv:
    np.random.seed(0)  # the workers' global generators are seeded from this process's
    return make(*arguments)
