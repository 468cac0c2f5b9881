"""The spaces that the envs of an evaluation must share, since one policy gets them in one batch."""

from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode

from shmvec.engine import Setup
from shmvec.fronts.evaluation.trials import Name
from shmvec.spaces.tree import SpaceTree


class SharedSpaces:
    """Those of the env that was built first, which was one of `task`."""

    def __init__(self, task: Name, observations: Space, actions: Space) -> None:
        self.setup = Setup(observations, actions, AutoresetMode.DISABLED, merge_infos=False)
        self.observation_tree = SpaceTree(observations, "observation")
        self.action_tree = SpaceTree(actions, "actions")
        self._task = task

    def admit(self, task: Name, observations: Space, actions: Space) -> None:
        """Observations may differ in their bounds, as Meta-World's goals do. Actions may not."""
        first = self.setup
        if observations != first.observations and not _fit_alike(first.observations, observations):
            raise self._mismatch(task, "observation", first.observations, observations)
        if actions != first.actions:
            raise self._mismatch(task, "action", first.actions, actions)

    def _mismatch(self, task: Name, what: str, first: Space, other: Space) -> ValueError:
        if task == self._task:
            return ValueError(f"two envs of one factory have the {what} spaces {first} and {other}")
        return ValueError(
            f"the tasks {self._task!r} and {task!r} have unlike {what} spaces, {first} and "
            f"{other}. Wrap their envs to be alike, or evaluate them apart"
        )


def _fit_alike(first: Space, other: Space) -> bool:
    """Whether they have the same structure, shapes and dtypes."""
    try:
        return is_space_dtype_shape_equiv(first, other)
    except (NotImplementedError, TypeError):  # Gymnasium does not know this kind of space
        return False
