"""The trials that have finished, in this call or in an earlier one with the same `out`."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from shmvec.errors import EnvError
from shmvec.evaluation.folder import Folder
from shmvec.evaluation.player import Rules, Score
from shmvec.evaluation.results import SuiteEvaluation
from shmvec.evaluation.traces import Ending, Trace
from shmvec.evaluation.trials import Name, Trial

logger = logging.getLogger("shmvec")


class Ledger:
    """Keeps the score or the error of each finished trial, and stores it in the folder, if any.

    The trials that the folder has from `earlier` calls count only after `accept`. Until then,
    nothing is written.

    Without `records_errors`, a trial that an earlier call has given up on is run again. Without
    `is_checked`, the new trials may be another policy's. Then the first of each task gets a bare
    trace, so that a later check looks at both kinds.
    """

    def __init__(
        self,
        trials: list[Trial],
        rules: Rules,
        folder: Folder | None,
        records_errors: bool,
        is_checked: bool,
    ) -> None:
        self.trials = trials
        self.scores: dict[int, Score] = {}
        self.earlier: dict[int, Score] = {}
        self.is_accepted = False
        self._errors: dict[int, Exception] = {}
        self._rules = rules
        self._folder = folder
        self._warned: set[Name] = set()
        self._played = defaultdict[Name, list[int]](list)  # the earlier trials that have a score
        for trial, (score, error) in folder.read().items() if folder else ():
            if error is None:
                self._played[trials[trial].task].append(trial)
            elif records_errors:
                self._errors[trial] = EnvError(error)
            else:
                continue
            self.earlier[trial] = score
        passed, traces = folder.read_checks() if folder else (set(), {})
        self.passed = passed & self._played.keys()  # the tasks that have passed the seed check
        self._unwritten: dict[int, Trace] = {}  # new traces of earlier trials, until `accept`
        # By task: the trials whose traces the folder keeps.
        self._traced = defaultdict[Name, list[int]](list)
        self._lasts = {trial: trace.last for trial, trace in traces.items() if trace.marks}
        # By task: a trial that was added without a check.
        self._unproven = {
            trials[i].task: i for i in traces if i in self.earlier and not traces[i].marks
        }
        self._to_mark = set() if is_checked else set(self._played)
        traces = {trial: trace for trial, trace in traces.items() if trace.marks}
        self.stored_traces = {task: self._choose(task, traces) for task in self._played}

    @property
    def path(self) -> Path:
        assert self._folder is not None
        return self._folder.path

    def accept(self) -> None:
        """Counts the earlier trials, and readies the folder for new ones."""
        self.scores, self.is_accepted = dict(self.earlier), True
        if self._errors:
            message = (
                'keeping %d error(s) recorded by an earlier call; on_error="raise" tries again'
            )
            logger.warning(message, len(self._errors))
        if self._folder:
            self._folder.begin(self.scores.keys())
            self.tidy()
            while self._unwritten:
                self.keep_trace(self._unwritten.popitem()[1])

    def tidy(self) -> None:
        """Removes from the folder the traces that better ones have replaced."""
        if self._folder and self.is_accepted:
            traced = {trial for each in self._traced.values() for trial in each}
            self._folder.keep_checks(self.passed, traced.union(self._unproven.values()))

    def video_path(self, trial: int) -> str | None:
        return str(self._folder.video_path(trial)) if self._folder and self._rules.videos else None

    def note_passed(self, task: Name) -> None:
        self.passed.add(task)
        if self._folder and self.is_accepted:
            self._folder.append_passed(task)

    def has_trace(self, task: Name) -> bool:
        return bool(self._traced[task])

    def wants_trace(self, trace: Trace, score: Score, is_costly: bool) -> bool:
        """Whether the trace of this new trial would tell more than those that its task has.

        If a trace `is_costly`, only a second one or a new outcome is worth having.
        """
        traced = self._traced[self.trials[trace.trial].task]
        scores = {each: self.scores[each] for each in traced}
        if is_costly and len(scores) == 2:
            return all(each.success != score.success for each in scores.values())
        lasts = {each: self._lasts[each] for each in traced} | {trace.trial: trace.last}
        return trace.trial in _most_telling(scores | {trace.trial: score}, lasts)

    def keep_trace(self, trace: Trace, score: Score | None = None) -> None:
        """Stores a trace. `score` is that of a new trial, which is added right afterwards."""
        if not self.is_accepted:
            self._unwritten[trace.trial] = trace
        elif self._folder and self._folder.append_trace(trace):
            task, scores = self.trials[trace.trial].task, self.scores
            kept = {i: scores[i] for i in self._traced[task]}
            kept[trace.trial], self._lasts[trace.trial] = score or scores[trace.trial], trace.last
            self._traced[task] = _most_telling(kept, self._lasts)
            if self._unproven.get(task) == trace.trial:
                del self._unproven[task]

    def spread_of_returns(self, task: Name) -> float:
        """The gap between the best and the worst of a task's earlier trials."""
        return float(np.ptp([np.sum(self.earlier[trial].total) for trial in self._played[task]]))

    def add(self, trial: int, score: Score, is_stored: bool) -> None:
        self.scores[trial], task = score, self.trials[trial].task
        if self._folder and task in self._to_mark:
            self._to_mark.remove(task)
            self._folder.append_trace(Trace(trial, Ending.of(score)))
            self._unproven[task] = trial
        if self._folder and is_stored:
            self._folder.append(trial, score, None)
        if self._lacks_key(score) and task not in self._warned:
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
        new = [i for i in self.scores.keys() - self.earlier.keys() if self.trials[i].task == task]
        for trial in new:
            del self.scores[trial]
            self._errors.pop(trial, None)
        self._traced[task] = [trial for trial in self._traced[task] if trial in self.earlier]
        if self._folder and new:
            self._folder.keep_trials(self.scores.keys())
            self.tidy()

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
            errors={trial: self._errors[trial] for trial in indices if trial in self._errors},
            videos={trial: path for trial, path in paths.items() if path.exists()},
        )

    def _choose(self, task: Name, traces: dict[int, Trace]) -> list[Trace]:
        """Returns the traces by which to check a task's earlier trials.

        Where the folder has no trace of a success, or none of a failure, a bare one stands in.
        """
        played = {trial: self.earlier[trial] for trial in self._played[task]}
        outcomes = {played[trial].success for trial in played if trial in traces}
        eligible = {i: s for i, s in played.items() if i in traces or s.success not in outcomes}
        chosen = _most_telling(eligible, self._lasts)
        self._traced[task] = [trial for trial in chosen if trial in traces]
        chosen.sort(key=lambda trial: trial not in traces)
        if (unproven := self._unproven.get(task)) in played and unproven not in chosen:
            chosen[1:] = [unproven]
        return [traces.get(trial) or Trace(trial, Ending.of(played[trial])) for trial in chosen]

    def _lacks_key(self, score: Score) -> bool:
        key = self._rules.success
        return isinstance(key, str) and not score.success and key not in score.info

    def _missing_key(self, score: Score) -> str:
        keys = list(score.info) if isinstance(score.info, Mapping) else []
        return f"has ended without the key {self._rules.success!r} in its info, which has {keys}"


def _most_telling(scores: dict[int, Score], lasts: dict[int, list[float]]) -> list[int]:
    """Returns the best failure and the worst success, which a change of `success` tips first.

    Without a success, the worst failure takes its place, and the other way round. Sparse rewards
    give many trials equal returns. Then the failure and the success that have ended nearest to each
    other are taken, by the numbers in `lasts`, or else the first two.
    """
    totals = {trial: float(np.nan_to_num(np.sum(each.total))) for trial, each in scores.items()}
    known = [trial for trial in scores if trial in lasts]
    nearness = dict.fromkeys(scores, -math.inf)
    for one, other in itertools.permutations(known, 2):
        if scores[one].success != scores[other].success and len(lasts[one]) == len(lasts[other]):
            nearness[one] = max(nearness[one], -math.dist(lasts[one], lasts[other]))
    first = max(totals, key=lambda i: (not scores[i].success, totals[i], nearness[i]))
    del totals[first]
    second = max(totals, key=lambda i: (scores[i].success, -totals[i], nearness[i]), default=None)
    return [first] if second is None else [first, second]
