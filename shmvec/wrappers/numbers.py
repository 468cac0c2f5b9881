"""The wrappers of continuous control: flattening, normalising and clipping."""

from functools import partial
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.core import ActType, ObsType, WrapperActType, WrapperObsType

from shmvec.native.clip import clip, clip_action
from shmvec.native.normalize import normalize_observation, normalize_reward
from shmvec.native.rearrange import flatten
from shmvec.wrappers.mixins import YieldsToMixins
from shmvec.wrappers.replay import Step, replay


class FlattenObservation(wrappers.FlattenObservation[WrapperObsType, ActType, ObsType]):
    """Makes each observation one flat array, with discrete parts one-hot."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.func: Any = partial(flatten, env, self.func)


class NormalizeObservation(
    YieldsToMixins, wrappers.NormalizeObservation[WrapperObsType, ActType, ObsType]
):
    """Scales observations to float32 with a running mean of 0 and a variance of 1.

    `obs_rms` holds the statistics, and `update_running_mean = False` freezes them.
    """

    def observation(self, observation: Any) -> Any:
        """The scaled observation. It counts in the statistics, unless they are frozen."""
        scaled = None if self._mixed else normalize_observation(self, observation)
        return super().observation(observation) if scaled is None else scaled


class NormalizeReward(YieldsToMixins, wrappers.NormalizeReward[ObsType, ActType]):
    """Divides rewards by the running deviation of their sum, discounted by `gamma`.

    `return_rms` holds the statistics, and `update_running_mean = False` freezes them.
    """

    def step(self, action: Any) -> Step:
        """Steps the env, and scales its reward."""
        if self._mixed:
            return super().step(action)
        result = self.env.step(action)
        return normalize_reward(self, result) or replay(self, super().step, result)


class ClipAction(wrappers.ClipAction[ObsType, WrapperActType, ActType]):
    """Clips each action to the bounds of the env's Box."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.func: Any = partial(clip_action, env, self.func)


class ClipReward(wrappers.ClipReward[ObsType, ActType]):
    """Clips each reward. One of the two bounds may be None."""

    def __init__(self, env: gymnasium.Env, min_reward: Any = None, max_reward: Any = None) -> None:
        super().__init__(env, min_reward, max_reward)
        self.func: Any = partial(clip, min_reward, max_reward, self.func)
