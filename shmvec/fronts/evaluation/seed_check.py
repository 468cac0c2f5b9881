"""The check of `evaluate`'s premise: that an episode depends on its seed alone."""

import copy
import itertools
import os
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space, iterate

from shmvec.engine import REPEAT, Engine, Reset
from shmvec.fronts.comparing import FIELDS, differences, digest
from shmvec.spaces.tree import ARRAY_SPACES, SpaceTree

MAX_STEPS = 1000  # of the episode that runs twice

_CAUSES = """The likely causes, with more in docs/evaluation.md:
- The env ignores its seed, as Meta-World's do, or draws something when it is built. Have its \
reset() choose from the seed.
- A wrapper carries state over a reset, as EpisodicLifeEnv does. Remove it.
- A normaliser still learns. Set its update_running_mean to False.
- The simulator's first reset differs from later ones. Call reset(seed=0) once in env_fn.
- The simulator keeps some state over a reset. Have reset() build it anew.
- MuJoCo's free camera is placed at the first frame. Give default_camera_config a "lookat".
"""
_SHARING = "- The envs share a process, and its state. Leave num_workers at None.\n"


class SeedCheck:
    """Runs the first seed more than once, and raises ValueError if the results differ.

    First every env is reset with it, and env 1 then again, which finds most faults before any step.
    Then env 0 *plays* that episode, as the new env of a plain loop would, and the check keeps its
    actions and results. At last another env, which has played an episode of its own by then,
    *repeats* those actions.
    """

    def __init__(self, seed: int, observations: Space, actions: Space) -> None:
        self.seed = seed
        self.playing = True
        self._observations = SpaceTree(observations, "observation")
        self._action_tree = SpaceTree(actions, "actions")
        self._actions: list[Any] = []
        self._results: list[Any] = []  # the reset's, and then one for each action

    def start(self, engine: Engine) -> None:
        """Leaves env 0 at the start of its episode, and the others idle."""
        pids = engine.worker_pids
        self._causes = _CAUSES + _SHARING * (len({*pids} - {os.getpid()}) < len(pids))
        engine.send(dict.fromkeys(range(len(pids)), Reset(self.seed, {})))
        engine.wait()
        batch = engine.take()
        self._results = [self._row(batch, 0)]
        for env in range(1, len(pids)):
            self._compare(0, self._row(batch, env), "in two envs")
        if len(pids) > 1:
            engine.send({1: Reset(self.seed, {})})
            engine.wait()
            self._compare(0, self._row(engine.take([1]), 0), "when one env is reset twice")
        engine.send({0: REPEAT})  # it gives its first observation again, for the policy

    def note_result(self, step: int, batch: Any, last: bool) -> None:
        """Of env 0, which has the first row. Step 0 is the reset, and follows a restart too."""
        if step == 0:
            self._compare(0, self._row(batch, 0), "after a restart")
            del self._results[1:], self._actions[:]
        else:
            self._results.append(self._row(batch, 0))
        self.playing = not last and step < MAX_STEPS

    def note_action(self, actions: Any) -> None:
        self._actions.append(copy.deepcopy(_row_of(self._action_tree, actions, 0)))

    def next_actions(self, step: int, batch: Any) -> list[Any]:
        """Checks a result of the env that repeats. Gives its next action, or none at the end."""
        self._compare(step, self._row(batch, 0), "when its actions are repeated")
        return self._actions[step : step + 1]

    def _row(self, batch: Any, row: int) -> tuple[Any, ...]:
        """Without the info, which may hold a clock's reading."""
        observation = _row_of(self._observations, batch[0], row)
        return digest((observation, *(column[row] for column in batch[1:4])))

    def _compare(self, step: int, result: tuple[Any, ...], occasion: str) -> None:
        for field, first, again in zip(FIELDS, self._results[step], result, strict=False):
            for path in differences(first, again, field):
                where = f"at step {step}" if step else "after the reset"
                raise ValueError(
                    "evaluate() needs an env whose episode depends on its seed alone, but with "
                    f"seed {self.seed}, {path} differs {where} {occasion}. {self._causes}"
                    "To evaluate the env as it is, pass check_seeds=False."
                )


def _row_of(tree: SpaceTree, batch: Any, row: int) -> Any:
    found = []
    for leaf, rows in zip(tree.leaves, tree.flatten(batch), strict=True):
        if not isinstance(leaf.space, ARRAY_SPACES) and type(rows) not in (tuple, list, np.ndarray):
            rows = iterate(batch_space(leaf.space), rows)  # a batch of the user's own design
        found.append(next(itertools.islice(rows, row, None)))
    return tree.nest(found)
