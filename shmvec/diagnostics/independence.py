"""For `bench`: tests whether envs give the same results in one process as in separate ones."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shmvec.diagnostics.runs import Difference, RandomRun
from shmvec.fronts.vector import ShmVectorEnv

_ENVS = 2
_LEAST_TIMEOUT = 3.0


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
        np.random.seed(0)  # the workers' global generators are seeded from this process's
        with ShmVectorEnv(env_fns) as envs:
            # Under spawn, most of this time goes to starting Python, which `slowest` leaves out.
            start = time.monotonic() - began
            timeout = _LEAST_TIMEOUT + 10 * slowest + 3 * start
            run = RandomRun(envs, seconds)
        np.random.seed(0)
        with ShmVectorEnv(env_fns) as envs:
            unsteady = {found.path: found for found in run.repeat(envs)}
        if found := next((found for found in unsteady.values() if not found.in_info), None):
            self.unknown = f"{found} of two runs with the same seeds"
        np.random.seed(0)
        if isinstance(changes := run.repeat_in_one_process(env_fns, timeout), str):
            self.objection = changes
        else:
            self.objection = self._first(each for each in changes if each.path not in unsteady)
        self._steps, self._saw_an_end = len(run.actions), run.ends.total() > 0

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
