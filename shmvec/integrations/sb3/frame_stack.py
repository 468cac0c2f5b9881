"""Stable-Baselines3's VecFrameStack, with a compiled kernel."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common import vec_env

from shmvec.native.rearrange import push_frames


class VecFrameStack(vec_env.VecFrameStack):
    """Replaces Stable-Baselines3's `VecFrameStack`, over any `VecEnv`, with the same results.

    It stacks the last `n_stack` observations of a Box, or of each Box in a Dict. `channels_order`
    is "first", "last", a dict of those by key, or None to tell from the shape of an image. Unlike
    the original's, its `reset()` does not wipe the batch that was returned last.
    """

    def __init__(
        self,
        venv: vec_env.VecEnv,
        n_stack: int,
        channels_order: str | Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(venv, n_stack, channels_order)
        self._leaves = compiled_leaves(self)

    def reset(self) -> Any:
        """Resets the envs. Unlike the original, it leaves the batch that it returned last alone."""
        for leaf in self._leaves.values():
            if isinstance(leaf, _Stacks):
                leaf.stacked_obs = np.empty_like(leaf.stacked_obs)
        return super().reset()


def compiled_leaves(wrapper: vec_env.VecFrameStack) -> dict[Any, Any]:
    """Gives the wrapper the kernel. Returns its stacks by key, or for a Box under None."""
    stacks = wrapper.stacked_obs
    leaves = getattr(stacks, "sub_stacked_observations", {None: stacks})
    for leaf in leaves.values():
        if hasattr(leaf, "stacked_obs"):
            leaf.__class__ = _Stacks
    return leaves


class _Stacks(vec_env.StackedObservations):
    """The frame stacks of one Box, for all envs."""

    stacked_obs: np.ndarray

    def update(self, observations: Any, dones: Any, infos: list[dict[str, Any]]) -> Any:
        ended = np.asarray(dones).nonzero()[0].tolist()
        stacks = None
        if all("terminal_observation" in infos[env] for env in ended):
            stacks = push_frames(self.stacked_obs, observations, self.stack_dimension, self.n_stack)
        if stacks is None:
            return super().update(observations, dones, infos)
        self.stacked_obs = stacks
        for env in ended:
            newest = -observations.shape[self.stack_dimension]
            older = stacks[env, :newest] if self.channels_first else stacks[env, ..., :newest]
            frames = older, infos[env]["terminal_observation"]
            infos[env]["terminal_observation"] = np.concatenate(frames, self.repeat_axis)
            older[...] = 0
        return stacks, infos
