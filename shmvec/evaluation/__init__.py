"""`evaluate` and `evaluate_suite`: one episode for each trial, on whichever env is free.

`api` checks the arguments and starts a `run`, which feeds the policy. `assignment` says which env
gets which trial, and `scripts` build and reset that env. In the worker, a `player` scores
the episode. What has finished goes into a `ledger`, and from there into the `folder` on disk.
The `checks` of the seeds and of stored trials replay `traces`, and put `questions` to the policy.
"""

import sys

from shmvec.evaluation.api import evaluate, evaluate_suite
from shmvec.evaluation.results import Evaluation, SuiteEvaluation
from shmvec.evaluation.trials import Trial

__all__ = ["Evaluation", "SuiteEvaluation", "Trial", "evaluate", "evaluate_suite"]

# Users' pickles store the module of a class. They get the public one, which never moves, and those
# that have been stored with another still open.
for _class in (Evaluation, SuiteEvaluation, Trial):
    _class.__module__ = "shmvec"
sys.modules["shmvec.fronts.evaluation"] = sys.modules[__name__]
