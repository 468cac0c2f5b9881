"""The spaces that the envs of an evaluation must share, since one policy gets them in one batch."""

from typing import Any

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from shmvec.engine import Setup
from shmvec.fronts.evaluation.trials import Name
from shmvec.spaces.tree import ARRAY_SPACES, SpaceTree


class SharedSpaces:
    """The spaces of the env that was built first, which later envs must fit. `task` is its task."""

    def __init__(self, task: Name, observations: Space, actions: Space) -> None:
        self.setup = Setup(observations, actions, AutoresetMode.DISABLED, merge_infos=False)
        self.observation_tree = SpaceTree(observations, "observation")
        self.action_tree = SpaceTree(actions, "actions")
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
