"""The wrappers of images: grayscale, resizing, stacking and Atari's preprocessing."""

from collections.abc import Container
from functools import cache, partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.core import ActType, ObsType, WrapperObsType

from shmvec.native.images import Shrinker, grayscale, plan_shrinker
from shmvec.native.rearrange import stack_frames
from shmvec.wrappers.mixins import YieldsToMixins
from shmvec.wrappers.replay import Step, replay
from shmvec.wrappers.versions import INSTALLED

# These wrappers pass observations on unread, except that the checker reads the first two steps'.
_BLIND_WRAPPERS = {
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.TimeLimit,
}
CHECKED_STEPS = 2
_RESIZE_KEEPS_ONE_CHANNEL = INSTALLED >= (1, 4)


class GrayscaleObservation(wrappers.GrayscaleObservation[WrapperObsType, ActType, ObsType]):
    """Turns RGB frames gray. With `keep_dim` they keep an axis for their one channel."""

    def __init__(self, env: gymnasium.Env, keep_dim: bool = False) -> None:
        super().__init__(env, keep_dim)
        self.func: Any = partial(grayscale, keep_dim, self.func)


class ResizeObservation(wrappers.ResizeObservation[WrapperObsType, ActType, ObsType]):
    """Resizes frames to `shape`, which is (height, width). It needs OpenCV."""

    def __init__(self, env: gymnasium.Env, shape: tuple[int, int]) -> None:
        super().__init__(env, shape)
        source: Any = env.observation_space.shape
        self.func: Any = partial(_resize, source, self.shape, self.func)


class FrameStackObservation(
    YieldsToMixins, wrappers.FrameStackObservation[WrapperObsType, ActType, ObsType]
):
    """Stacks the last `stack_size` observations along a new first axis.

    At an episode's start, `padding_type` fills the stack: "reset", "zero" or an observation.
    """

    def step(self, action: Any) -> Step:
        """Steps the env, and stacks its observation."""
        if self._mixed:
            return super().step(action)
        result = self.env.step(action)
        return stack_frames(self, result) or replay(self, super().step, result)


class AtariPreprocessing(YieldsToMixins, wrappers.AtariPreprocessing):
    """Random starts, frame skipping, the maximum of two frames, grayscale and resizing.

    It needs OpenCV, and an ALE env with `frameskip=1`. That env draws a colour frame in each
    skipped step, which this wrapper would throw away. The wrapper stops that drawing, if nothing
    lies between the two but the wrappers of `gymnasium.make` and `RecordEpisodeStatistics`.
    """

    _steps = 0

    def step(self, action: Any) -> Step:
        """Repeats the action for `frame_skip` frames."""
        is_plain = self._steps >= CHECKED_STEPS and not self._mixed
        game = unwatched_game(self.env) if is_plain else None
        if game is None:
            result = super().step(action)
            self._steps += 1
            return result
        kind = game._obs_type
        try:
            game._obs_type = "ram"
            return super().step(action)
        finally:
            game._obs_type = kind

    def _get_obs(self) -> np.ndarray:
        latest, earlier = self.obs_buffer
        shrinker = checked_shrinker(latest.shape, self.screen_size[::-1])
        if shrinker is None or self._mixed:
            return super()._get_obs()
        if self.frame_skip > 1:
            np.maximum(latest, earlier, out=latest)
        frame: Any = shrinker(latest)
        if self.scale_obs:
            frame = frame.astype(np.float32) / 255.0
        return frame[..., None] if self.grayscale_obs and self.grayscale_newaxis else frame


def unwatched_game(env: Any, also_blind: Container[type] = ()) -> Any:
    """Returns ALE's env, or None if a wrapper on the way to it may use its observations."""
    while type(env) in _BLIND_WRAPPERS or type(env) in also_blind:
        env = env.env
    return env if type(env).__module__ == "ale_py.env" and hasattr(env, "_obs_type") else None


def _resize(source: tuple[int, ...], target: tuple[int, int], otherwise: Any, frame: Any) -> Any:
    shrinker = checked_shrinker(source, target)
    if shrinker is None or (shrunk := shrinker(frame)) is None:
        return otherwise(frame)
    return shrunk if _RESIZE_KEEPS_ONE_CHANNEL or source[2:] != (1,) else shrunk[..., 0]


@cache
def checked_shrinker(source: tuple[int, ...], target: tuple[int, int]) -> Shrinker | None:
    """Returns the kernel for these sizes, or None if it differs from the installed OpenCV.

    OpenCV's rounding depends on how it was compiled. The comparison waits for the first frame, so
    that a process which only builds an env and then forks has not started OpenCV's threads.
    """
    import cv2

    if (shrinker := plan_shrinker(source, (int(target[0]), int(target[1])))) is not None:
        for noise in np.random.default_rng(0).integers(0, 256, (4, *source), np.uint8):
            expected = cv2.resize(noise, target[::-1], interpolation=cv2.INTER_AREA)
            if np.asarray(shrinker(noise)).tobytes() != expected.tobytes():
                return None
    return shrinker
