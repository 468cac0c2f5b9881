"""Lets a rollout run under Stable-Baselines3's wrappers, which know only whole batches.

While the envs run, a *view* of each wrapper shows the policy what that wrapper will make of the
ready rows. Afterwards the steps go through the wrappers themselves, one batch at a time. So their
state, their files and the rewards are their own work.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnv

from shmvec.engine import Rows
from shmvec.integrations.sb3.frame_stack import VecFrameStack, compiled_leaves
from shmvec.native.rearrange import push_frames
from shmvec.spaces.tree import map_leaves

View = Callable[[Any, Rows], Any]

NUMBERS_IN_UPDATE = 1 << 20  # bounds the memory that an update of the statistics takes


class StackView:
    """Stacks frames as a `VecFrameStack` will, on a copy of its stacks."""

    def __init__(self, wrapper: vec_env.VecFrameStack) -> None:
        self.leaves = compiled_leaves(wrapper)
        self.stacks = {key: leaf.stacked_obs.copy() for key, leaf in self.leaves.items()}

    def __call__(self, observations: Any, rows: Rows) -> Any:
        if isinstance(observations, dict):
            return {key: self._push(key, each, rows) for key, each in observations.items()}
        return self._push(None, observations, rows)

    def _push(self, key: Any, frames: np.ndarray, rows: Rows) -> np.ndarray:
        leaf, stacks = self.leaves[key], self.stacks[key]
        is_new = rows.steps > 0  # an env's first observation is in its stack already
        stacks[rows.env_ids[rows.starts & is_new]] = 0
        old = stacks[rows.env_ids]
        pushed: Any = push_frames(old, frames, leaf.stack_dimension, leaf.n_stack)
        pushed[~is_new] = old[~is_new]
        stacks[rows.env_ids] = pushed
        return pushed


def _normalizing(wrapper: vec_env.VecNormalize) -> View | None:
    return (lambda batch, rows: wrapper.normalize_obs(batch)) if wrapper.norm_obs else None


def _transposing(wrapper: vec_env.VecTransposeImage) -> View:
    return lambda batch, rows: wrapper.transpose_observations(batch)


# By the wrapper's exact class, since a subclass may do anything.
VIEWS: dict[type, Callable[[Any], View | None]] = {
    VecFrameStack: StackView,
    vec_env.VecFrameStack: StackView,
    vec_env.VecMonitor: lambda wrapper: None,
    vec_env.VecNormalize: _normalizing,
    vec_env.VecTransposeImage: _transposing,
}


def wrappers_of(env: VecEnv) -> list[Any]:
    """Returns the wrappers, innermost first."""
    return [*wrappers_of(env.venv), env] if isinstance(env, vec_env.VecEnvWrapper) else []


def seen_through(env: VecEnv, act: Callable[[Any, Rows], Any]) -> Callable[[Any, Rows], Any]:
    """Returns a policy for a rollout, which gives `act` the observations as `env` would."""
    views = list(filter(None, (VIEWS[type(each)](each) for each in wrappers_of(env))))

    def policy(observations: Any, rows: Rows) -> Any:
        for view in views:
            observations = view(observations, rows)
        return act(observations, rows)

    return policy


def learning_statistics(env: VecEnv) -> list[Any]:
    """Returns each `RunningMeanStd` of observations that a step of `env` would update."""
    found: list[Any] = []
    for wrapper in wrappers_of(env):
        if isinstance(wrapper, vec_env.VecNormalize) and wrapper.training and wrapper.norm_obs:
            map_leaves(found.append, wrapper.obs_rms)
    return found


def replay(env: Any, rollout: Any) -> Iterator[Any]:
    """Yields what `env.step` would have returned for each step of the rollout.

    The statistics of observations stand still, as they did for the policy. They count the whole
    rollout once its last step is through.
    """
    base, steps = env.unwrapped, len(rollout.rewards)
    uncounted: dict[Any, list[np.ndarray]] = {each: [] for each in learning_statistics(env)}
    for step in range(steps):
        # A copy, so that a callback which keeps one batch does not keep the rollout's memory.
        observations = map_leaves(partial(_copy_of, step + 1), rollout.observations)
        numbers = rollout.rewards[step], rollout.terminations[step], rollout.truncations[step]
        base._replayed = observations, *numbers, rollout.infos[step].tolist()
        for statistics, batches in uncounted.items():
            statistics.update = batches.append
        try:
            result = env.step_wait()
        finally:
            base._replayed = None
            for statistics in uncounted:
                del statistics.update
        if step + 1 == steps:
            for statistics, batches in uncounted.items():
                _count(statistics, batches)
        yield result


def _copy_of(step: int, column: np.ndarray) -> np.ndarray:
    return column[step].copy()


def _count(statistics: Any, batches: list[np.ndarray]) -> None:
    together = max(1, NUMBERS_IN_UPDATE // max(1, batches[0].size))
    for start in range(0, len(batches), together):
        statistics.update(np.concatenate(batches[start : start + together], dtype=np.float64))
