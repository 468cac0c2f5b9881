"""The trials that have finished, in this call or in an earlier one with the same `out`."""

import logging
from collections.abc import Iterable, Mapping

import numpy as np

from shmvec.errors import EnvError
from shmvec.fronts.evaluation.folder import Folder
from shmvec.fronts.evaluation.player import Rules, Score
from shmvec.fronts.evaluation.results import SuiteEvaluation
from shmvec.fronts.evaluation.trials import Name, Trial

logger = logging.getLogger("shmvec")


class Ledger:
    """Keeps the score or the error of each finished trial, and stores it in the folder, if any.

    Without `records_errors`, a trial that an earlier call has given up on is run again.
    """

    def __init__(
        self, trials: list[Trial], rules: Rules, folder: Folder | None, records_errors: bool
    ) -> None:
        self.trials = trials
        self.scores: dict[int, Score] = {}
        self._errors: dict[int, Exception] = {}
        self._rules = rules
        self._folder = folder
        self._warned: set[Name] = set()
        for trial, score, error in folder.read() if folder else ():
            self.scores[trial] = score
            self._errors |= {} if error is None else {trial: EnvError(error)}
        if not records_errors:
            self._forget(list(self._errors))
        elif self._errors:
            message = (
                'keeping %d error(s) recorded by an earlier call; on_error="raise" tries again'
            )
            logger.warning(message, len(self._errors))
        self._earlier = set(self.scores)

    def video_path(self, trial: int) -> str | None:
        return str(self._folder.video_path(trial)) if self._folder and self._rules.videos else None

    def add(self, trial: int, score: Score) -> None:
        self.scores[trial] = score
        if self._folder:
            self._folder.append(trial, score, None)
        if self._lacks_key(score) and (task := self.trials[trial].task) not in self._warned:
            self._warned.add(task)
            logger.warning("task %r: a trial %s", task, self._missing_key(score))

    def add_error(self, trial: int, error: Exception) -> None:
        shape = self._rules.reward_shape
        score = Score(np.full(shape, np.nan) if shape else np.nan, 0, False, False, {})
        self._errors[trial], self.scores[trial] = error, score
        if self._folder:
            self._folder.append(trial, score, f"{type(error).__name__}: {error}")

    def withdraw(self, task: Name) -> None:
        """Forgets this call's results of a task, because the task has failed the seed check."""
        new = self.scores.keys() - self._earlier
        self._forget([trial for trial in new if self.trials[trial].task == task])

    def check_success_key(self) -> None:
        """Raises ValueError for a task whose success rate is 0 only because its infos lack the key.

        Some envs give the success key only at a success. So a missing key is accepted if some trial
        has succeeded, and no trial has ended with the key set to False.
        """
        played = {trial: each for trial, each in self.scores.items() if trial not in self._errors}
        telling = {trial: each for trial, each in played.items() if not self._lacks_key(each)}
        if telling and all(score.success for score in telling.values()):
            return
        heard = {self.trials[trial].task for trial in telling}
        for trial, score in played.items():
            if (task := self.trials[trial].task) not in heard:
                raise ValueError(f"task {task!r}: every trial {self._missing_key(score)}")

    def result(self) -> SuiteEvaluation:
        indices = sorted(self.scores)
        trials, scores = [self.trials[i] for i in indices], [self.scores[i] for i in indices]
        seeds, shape = [trial.seed for trial in trials], self._rules.reward_shape or ()
        successes = np.array([score.success for score in scores], bool)
        paths = {
            i: self._folder.video_path(i) for i in indices if self._folder and self._rules.videos
        }
        return SuiteEvaluation(
            seeds=np.array(seeds, np.int64 if max(seeds, default=0) < 2**63 else object),
            returns=np.array([score.total for score in scores], float).reshape(-1, *shape),
            lengths=np.array([score.length for score in scores], np.int64),
            terminated=np.array([score.terminated for score in scores], bool),
            final_infos=[score.info for score in scores],
            tasks=[trial.task for trial in trials],
            successes=None if self._rules.success is None else successes,
            trials=np.array(indices, np.int64),
            errors=dict(sorted(self._errors.items())),
            videos={trial: path for trial, path in paths.items() if path.exists()},
        )

    def _forget(self, trials: Iterable[int]) -> None:
        for trial in trials:
            del self.scores[trial]
            self._errors.pop(trial, None)
        if self._folder and trials:
            self._folder.remove(set(trials))

    def _lacks_key(self, score: Score) -> bool:
        key = self._rules.success
        return isinstance(key, str) and not score.success and key not in score.info

    def _missing_key(self, score: Score) -> str:
        keys = list(score.info) if isinstance(score.info, Mapping) else []
        return f"has ended without the key {self._rules.success!r} in its info, which has {keys}"
