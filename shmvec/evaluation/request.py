"""All that one call of `evaluate` or `evaluate_suite` has asked for, once it is checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shmvec.engine import Options, Rows
from shmvec.evaluation.player import Rules
from shmvec.evaluation.trials import Name, Trial


@dataclass(frozen=True)
class Request:
    tasks: dict[Name, Callable[[], Any]]
    policy: Callable[[Any, Rows], Any]
    trials: list[Trial]
    rules: Rules
    options: Options
    num_envs: int
    check_seeds: bool
    is_suite: bool  # False for `evaluate`, whose one task has no name that the user knows
    batch_size: int | None = None
    records_errors: bool = False
    check_resume: bool = False  # False also if there is no folder

    @property
    def in_rounds(self) -> bool:
        """Whether each call of the policy waits for all envs, so that timing changes no batch."""
        return not self.is_suite or self.batch_size == self.num_envs

    def name_trial(self, trial: int) -> str:
        task, seed, _ = self.trials[trial]
        if self.is_suite:
            return f"trial {trial} (task {task!r}, seed {seed})"
        return f"the episode with seed {seed}"
