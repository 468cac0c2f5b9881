"""The spaces that the envs of an evaluation must share, since one policy gets them in one batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from shmvec.engine import Setup
from shmvec.evaluation.checksums import Checksummer
from shmvec.evaluation.trials import Name
from shmvec.spaces.tree import ARRAY_SPACES, SpaceTree


class SharedSpaces:
    """The spaces of the env that was built first, which later envs must fit. `task` is its task."""

    def __init__(self, task: Name, observations: Space, actions: Space) -> None:
        self.setup = Setup(observations, actions, AutoresetMode.DISABLED, merge_infos=False)
        self.observation_tree = SpaceTree(observations, "observation")
        self.paths = [leaf.path for leaf in self.observation_tree.leaves]
        self._action_tree = tree = SpaceTree(actions, "actions")
        self._are_floats = [getattr(leaf.space.dtype, "kind", "") == "f" for leaf in tree.leaves]
        self.has_float_actions = any(self._are_floats)
        self._task = task

    def admit(self, task: Name, observations: Space, actions: Space) -> None:
        """Raises ValueError unless a new env's spaces fit those of the first env.

        Observations may differ in their bounds, as Meta-World's goals do. Actions may not.
        """
        first = self.setup
        leaves = self.observation_tree.leaves, SpaceTree(observations, "observation").leaves
        ours, theirs = ({leaf.path: leaf.space for leaf in each} for each in leaves)
        for path in ours | theirs:
            if not _fit_alike(ours.get(path), theirs.get(path)):
                raise self._mismatch(task, path, ours.get(path), theirs.get(path))
        if actions != first.actions:
            raise self._mismatch(task, "action", first.actions, actions)

    def batch_of(self, leaves: list[Any], rows: int) -> Any:
        """Returns a batch in which each row is the observation that has these leaves."""
        columns = []
        for part, leaf in zip(self.observation_tree.leaves, leaves, strict=True):
            out: Any = create_empty_array(part.space, rows)
            columns.append(concatenate(part.space, [leaf] * rows, out))
        return self.observation_tree.nest(columns)

    def observation_columns(self, batch: Any) -> list[Any]:
        """Returns the leaves of a batch of observations. Each can be indexed by row."""
        return _columns(self.observation_tree, batch)

    def action_rows(self, batch: Any) -> Callable[[int], Any]:
        """Returns a function that gives one row of a batch of actions."""
        tree, columns = self._action_tree, _columns(self._action_tree, batch)
        if tree.root.children is None:
            return columns[0].__getitem__
        return lambda row: tree.nest([each[row] for each in columns])

    def numbers_in(self, action: Any) -> list[np.ndarray]:
        """Returns a flat array for each leaf of an action: its numbers, or else its checksum."""
        leaves = zip(self._action_tree.leaves, self._action_tree.flatten(action), strict=True)
        return [
            np.ravel(leaf).astype(float if is_float else np.int64)
            if isinstance(part.space, ARRAY_SPACES)
            else np.array([int(Checksummer()(leaf)[:8], 16)])
            for (part, leaf), is_float in zip(leaves, self._are_floats, strict=True)
        ]

    def scaled(self, action: Any, factor: float) -> Any:
        """Returns the action with its floats multiplied by `factor`."""
        leaves = zip(self._action_tree.flatten(action), self._are_floats, strict=True)
        return self._action_tree.nest(
            [np.multiply(leaf, factor) if is_float else leaf for leaf, is_float in leaves]
        )

    def _mismatch(self, task: Name, what: str, first: Any, other: Any) -> ValueError:
        if task == self._task:
            return ValueError(f"two envs of one factory have the {what} spaces {first} and {other}")
        return ValueError(
            f"the tasks {self._task!r} and {task!r} have unlike {what} spaces, {first} and "
            f"{other}. Wrap their envs to be alike, or evaluate them apart"
        )


def _fit_alike(first: Any, other: Any) -> bool:
    """Whether two leaves fit in one batch. Arrays need the same kind of space, shape and dtype.

    Any other leaf, such as MiniGrid's mission, only needs the same kind of space.
    """
    if type(first) is not type(other):
        return False
    is_array = isinstance(first, ARRAY_SPACES)
    return not is_array or (first.shape, first.dtype) == (other.shape, other.dtype)


def _columns(tree: SpaceTree, batch: Any) -> list[Any]:
    columns = tree.flatten(batch)
    for place, (leaf, rows) in enumerate(zip(tree.leaves, columns, strict=True)):
        if type(rows) not in (tuple, list, np.ndarray):  # such as a batch of the user's own design
            is_array = isinstance(leaf.space, ARRAY_SPACES)
            columns[place] = list(rows if is_array else iterate(batch_space(leaf.space), rows))
    return columns
