"""A run with random actions, and its repetition on other vector envs, for `check` and `bench`."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from shmvec.diagnostics.comparing import FIELDS, differences, digest
from shmvec.fronts.vector import ShmVectorEnv


class OneProcess(ShmVectorEnv):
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
    """Resets a vector env with the seed 0, and keeps the actions and results from there on."""

    def __init__(self, envs: Any) -> None:
        envs.action_space.seed(0)
        self.actions: list[Any] = []
        self.results = [_reset(envs, 0)]
        self._first_end: int | None = None

    def step(self, envs: Any) -> None:
        self.actions.append(envs.action_space.sample())
        self.results.append(digest(result := envs.step(self.actions[-1])))
        if self._first_end is None and (result[2] | result[3]).any():
            self._first_end = len(self.actions)

    @property
    def has_second_episode(self) -> bool:
        """Whether some env has ended an episode, been reset, and stepped again."""
        return self._first_end is not None and len(self.actions) >= self._first_end + 2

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


def _reset(envs: Any, seed: int) -> tuple[Any, ...]:
    observations, infos = digest(envs.reset(seed=seed))
    return observations, 0, 0, 0, infos
