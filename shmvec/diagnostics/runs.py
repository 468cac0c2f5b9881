"""A run with random actions, and its repetition on other vector envs, for `check` and `bench`."""

import contextlib
import functools
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shmvec.diagnostics.comparing import FIELDS, differences, digest
from shmvec.engine import running_as
from shmvec.errors import one_line
from shmvec.fronts.vector import ShmVectorEnv

_FEWEST_STEPS, _USUAL_STEPS, _MOST_STEPS = 3, 300, 5000


class _OneProcess(ShmVectorEnv):
    """A vector env with all envs in one worker.

    Envs that cannot share a process may hang anywhere, so building, resetting, stepping and closing
    each have a timeout.
    """

    def __init__(self, env_fns: list[Any], timeout: float) -> None:
        self._build_timeout = timeout
        limits: Any = dict.fromkeys(("step_timeout", "reset_timeout", "close_timeout"), timeout)
        super().__init__(env_fns, num_workers=1, **limits)


class Difference(NamedTuple):
    path: str
    step: int  # 0 is the reset

    @property
    def in_info(self) -> bool:
        """Whether the difference is in an info. That is no fault, as an info may hold a time."""
        return self.path.startswith("info")

    def __str__(self) -> str:
        return f"{self.path} differs at step {self.step}"


class RandomRun:
    """Resets a vector env with the seed 0, steps it at random, and keeps the actions and results.

    Unless `steps` says how far to go, the run takes the usual number of steps, or more if no second
    episode has begun by then. It then also stops once `seconds` have passed.

    `ends` counts the episodes that were terminated and truncated, and whose next reset was seen.
    """

    def __init__(self, envs: Any, seconds: float, steps: int | None = None) -> None:
        envs.action_space.seed(0)
        self.actions: list[Any] = []
        self.results = [_reset(envs, 0)]
        self.ends, deadline = Counter[str](), time.monotonic() + seconds
        while len(self.actions) < (steps or (_USUAL_STEPS if self.ends.total() else _MOST_STEPS)):
            if not steps and len(self.actions) >= _FEWEST_STEPS and time.monotonic() > deadline:
                break
            _, _, terminated, truncated, _ = self.results[-1]
            self.ends.update(terminated=int(np.sum(terminated)), truncated=int(np.sum(truncated)))
            self.actions.append(envs.action_space.sample())
            self.results.append(digest(envs.step(self.actions[-1])))

    def repeat(self, envs: Any, seed: int = 0) -> Iterator[Difference]:
        """Resets `envs` and steps them with this run's actions.

        Yields a Difference for each path in the results, at the first step where that path differs
        from this run.
        """
        steps = (digest(envs.step(actions)) for actions in self.actions)
        again, seen = itertools.chain([_reset(envs, seed)], steps), set()
        for step, results in enumerate(zip(self.results, again, strict=True)):
            for field, first, second in zip(FIELDS, *results, strict=True):
                for path in differences(first, second, field):
                    if path not in seen:
                        seen.add(path)
                        yield Difference(path, step)

    def repeat_in_one_process(self, env_fns: list[Any], timeout: float) -> list[Difference] | str:
        """Returns the differences when the envs share a worker, or the error that this causes."""
        try:
            with quiet_logger(), _OneProcess(env_fns, timeout) as envs:
                return list(self.repeat(envs))
        except Exception as error:
            return one_line(error)


def _reset(envs: Any, seed: int) -> tuple[Any, ...]:
    observations, infos = digest(envs.reset(seed=seed))
    return observations, 0, 0, 0, infos


@contextlib.contextmanager
def quiet_logger() -> Iterator[None]:
    """Turns shmvec's logger off, for a test whose failure the command reports in its own words."""
    logger = logging.getLogger("shmvec")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def numbered(env_fns: list[Callable[[], Any]]) -> list[Callable[[], Any]]:
    """The factories, changed so that `env_index()` works in them under Gymnasium's vector envs."""
    return [functools.partial(_built_as, index, env_fn) for index, env_fn in enumerate(env_fns)]


def _built_as(index: int, env_fn: Callable[[], Any]) -> Any:
    with running_as(index):
        return env_fn()
