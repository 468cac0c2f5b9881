"""The check of an evaluation's premise: that an episode depends on its seed alone."""

import copy
import itertools
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from shmvec.engine import Outcome
from shmvec.fronts.comparing import FIELDS, differences, digest
from shmvec.spaces.tree import ARRAY_SPACES, SpaceTree

MAX_STEPS = 1000  # the most steps of the checked episode that are repeated

_CAUSES = """The likely causes, with more in docs/guides/evaluation.md:
- The env ignores its seed, as Meta-World's do, or draws something when it is built. Have its \
reset() choose from the seed.
- A wrapper carries state over a reset, as EpisodicLifeEnv does. Remove it.
- A normaliser still learns. Set its update_running_mean to False.
- The simulator's first reset differs from later ones. Call reset(seed=0) once in env_fn.
- The simulator keeps some state over a reset. Have reset() build it anew.
- MuJoCo's free camera is placed at the first frame. Give default_camera_config a "lookat".
- A reset moves things in MuJoCo that the first frame does not show yet. Call mj_forward after it.
"""
_SHARING = "- The envs share a process, and its state. Leave num_workers at None.\n"


class Unrepeatable(Exception):
    """Two runs of one trial differ. The argument says where."""


class SeedCheck:
    """Runs one trial of a task more than once, and raises Unrepeatable if the results differ.

    One env *plays* that trial, and the check keeps its actions and results. Every other new env
    *probes*: before its own trial, it is reset as for the checked trial, and one such env is reset
    twice. Probing finds most faults before any step. Finally an env that has already played an
    episode *repeats* the actions.
    """

    def __init__(self, trial: int, chunk: int | None) -> None:
        self.trial = trial
        self.player: int | None = None
        self.is_recorded = False
        self.is_being_repeated = False
        self.failures = 0  # how often an env has failed while it probed or repeated
        self.actions: list[Any] = []
        self._most_actions = -(-MAX_STEPS // (chunk or 1))
        self._results: list[Any] = []  # the reset's result, and then one for each action
        self._probes = ["in two envs", "when one env is reset twice"]

    def next_probes(self) -> list[str]:
        """For a new env: what each of its extra resets tests, in words for an error."""
        probes, self._probes = self._probes, self._probes[:1]
        return probes

    def note_result(self, is_first: bool, result: tuple[Any, ...], is_last: bool) -> None:
        """Keeps a result of the env that plays the trial.

        If the trial is run again after a failure, the record starts over.
        """
        if is_first:
            self.compare(0, result, "in two envs")
            del self._results[1:], self.actions[:]
        else:
            self._results.append(digest(result))
        self.is_recorded = is_last or len(self.actions) == self._most_actions

    def note_action(self, action: Any) -> None:
        self.actions.append(copy.deepcopy(action))

    def compare(self, step: int, result: tuple[Any, ...], occasion: str) -> None:
        """Raises Unrepeatable if `result` differs from the one that is kept for `step`.

        For the reset, which is step 0, the result is kept from whichever env is reset first.
        """
        if not self._results:
            self._results.append(digest(result))
        for field, first, again in zip(FIELDS, self._results[step], digest(result), strict=False):
            for path in differences(first, again, field):
                where = f"at step {step}" if step else "after the reset"
                raise Unrepeatable(f"{path} differs {where} {occasion}")


def refusal(what: str, finding: Unrepeatable, shared: bool) -> ValueError:
    """The error for the user when the seed check has failed. `what` names the episode."""
    return ValueError(
        f"an evaluation needs an env whose episode depends on its seed alone, but in {what}, "
        f"{finding}. {_CAUSES}{_SHARING * shared}"
        "To evaluate the env as it is, pass check_seeds=False."
    )


def result_of(outcome: Outcome) -> tuple[Any, ...]:
    """The fields of an outcome to compare. The info is left out, since it may hold a time."""
    return outcome.value, outcome.reward, outcome.terminated, outcome.truncated


def row_of(tree: SpaceTree, batch: Any, row: int) -> Any:
    found = []
    for leaf, rows in zip(tree.leaves, tree.flatten(batch), strict=True):
        if not isinstance(leaf.space, ARRAY_SPACES) and type(rows) not in (tuple, list, np.ndarray):
            rows = iterate(batch_space(leaf.space), rows)  # a batch of the user's own design
        found.append(next(itertools.islice(rows, row, None)))
    return tree.nest(found)
