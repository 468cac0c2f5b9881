"""ClipObservation, which Gymnasium has only as a TransformObservation with a lambda."""

from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.core import ActType, ObsType, WrapperObsType
from gymnasium.error import InvalidBound
from gymnasium.spaces import Box

from shmvec.native.clip import clip
from shmvec.wrappers.versions import IS_TESTED


class ClipObservation(wrappers.TransformObservation[WrapperObsType, ActType, ObsType]):
    """Gives `numpy.clip(observation, low, high)`. Gymnasium needs a lambda for that.

    The env's observation space must be a Box, and is clipped in the same way. A bound is a number,
    an array that broadcasts to the Box's shape, or None. As in NumPy, a list or a float64 array
    makes the result float64. Bounds that are NaN, crossed, misshapen or both None raise
    `gymnasium.error.InvalidBound`.
    """

    def __init__(self, env: gymnasium.Env, low: Any, high: Any) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, low=low, high=high)
        otherwise = partial(np.clip, a_min=low, a_max=high)
        super().__init__(env, partial(clip, low, high, otherwise) if IS_TESTED else otherwise, None)
        if not isinstance(space := env.observation_space, Box):
            raise TypeError(f"ClipObservation needs a Box of observations, not {space}")
        _check_bounds(low, high, space.shape)
        lows, highs = np.asarray(otherwise(space.low)), np.asarray(otherwise(space.high))
        self.observation_space: Any = Box(lows, highs, space.shape, lows.dtype.type)


def _check_bounds(low: Any, high: Any, shape: tuple[int, ...]) -> None:
    given = {name: bound for name, bound in (("low", low), ("high", high)) if bound is not None}
    if not given:
        raise InvalidBound("low and high cannot both be None")
    for name, bound in given.items():
        try:
            invalid = np.isnan(np.broadcast_to(bound, shape)).any()
        except (TypeError, ValueError):
            invalid = True
        if invalid:
            raise InvalidBound(f"{name} must be numbers that broadcast to {shape}, not {bound!r}")
    if len(given) == 2 and np.greater(low, high).any():
        raise InvalidBound(f"low must not be above high: {low!r} and {high!r}")
