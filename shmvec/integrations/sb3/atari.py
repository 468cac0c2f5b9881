"""Stable-Baselines3's AtariWrapper, with compiled kernels.

The original has ALE draw four RGB frames for each step, takes the maximum of the last two, turns
that grey and shrinks it. But the console's screen only has the numbers of colours, and the grey
depends only on a pixel's two numbers. So it is looked up in a table, and no RGB frame is drawn.
"""

from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.monitor import Monitor

from shmvec.native.screens import has_only, look_up_pairs
from shmvec.wrappers.frames import CHECKED_STEPS, checked_shrinker, unwatched_game

_BLIND = {Monitor, atari_wrappers.NoopResetEnv, atari_wrappers.StickyActionEnv}


class AtariWrapper(atari_wrappers.AtariWrapper):
    """Replaces Stable-Baselines3's `AtariWrapper`, with the same arguments and results.

    Use it as `make_vec_env(id, n, wrapper_class=AtariWrapper)`, in place of `make_atari_env`. It is
    fastest if only `Monitor` and the wrappers of `gymnasium.make` lie between it and ALE's env.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        noop_max: int = 30,
        frame_skip: int = 4,
        screen_size: int = 84,
        terminal_on_life_loss: bool = True,
        clip_reward: bool = True,
        action_repeat_probability: float = 0.0,
    ) -> None:
        arguments = noop_max, frame_skip, screen_size, terminal_on_life_loss, clip_reward
        super().__init__(env, *arguments, action_repeat_probability)
        layer: Any = self.env
        while layer is not env:
            kind = type(layer)
            if kind is atari_wrappers.WarpFrame:
                layer.__class__ = _WarpFrame
            elif kind is atari_wrappers.MaxAndSkipEnv:
                game = unwatched_game(layer.env, _BLIND)
                if game and game._obs_type == "rgb":
                    layer.__class__ = _MaxAndSkip
                    layer.use_screens_of(game)
            layer = layer.env


class _GrayFrame:
    """What `_MaxAndSkip` gives `_WarpFrame`. The wrappers between them only pass it on."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels


class _MaxAndSkip(atari_wrappers.MaxAndSkipEnv):
    """As in the original, a step that the game's end cuts short keeps the earlier screens."""

    def use_screens_of(self, game: Any) -> None:
        self._game, self._steps = game, 0
        self._screens = [np.zeros(self._obs_buffer.shape[1:3], np.uint8) for _ in range(2)]
        # ALE does not tell its palette, so each colour is learnt when it first shows. 0 is black.
        self._palette, self._known = np.zeros((256, 3), np.uint8), np.zeros(256, np.uint8)
        self._grays: Any = np.zeros((256, 256), np.uint8)  # of the maximum of two colours

    def step(self, action: Any) -> Any:
        game, total = self._game, 0.0
        self._steps += 1
        game._obs_type = "ram" if self._steps > CHECKED_STEPS else "rgb"
        try:
            for to_come in reversed(range(self._skip)):
                _, reward, terminated, truncated, info = self.env.step(action)
                total += float(reward)
                if to_come < 2:
                    game.ale.getScreen(screen := self._screens[to_come])
                    if not has_only(screen, self._known):
                        self._learn_colours(screen, game.ale.getScreenRGB())
                if terminated or truncated:
                    break
        finally:
            game._obs_type = "rgb"
        frame = _GrayFrame(look_up_pairs(self._grays, *self._screens))
        return frame, total, terminated, truncated, info

    def _learn_colours(self, screen: np.ndarray, rgb: np.ndarray) -> None:
        import cv2

        self._palette[screen], self._known[screen] = rgb, 1
        maxima = np.maximum(self._palette[:, None], self._palette)
        self._grays = cv2.cvtColor(maxima, cv2.COLOR_RGB2GRAY)


class _WarpFrame(atari_wrappers.WarpFrame):
    def observation(self, frame: Any) -> np.ndarray:
        import cv2

        is_gray = type(frame) is _GrayFrame
        gray = frame.pixels if is_gray else cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
        shrinker = checked_shrinker(gray.shape, (self.height, self.width))
        if shrinker is None or (small := shrinker(gray)) is None:
            small = cv2.resize(gray, (self.width, self.height), interpolation=cv2.INTER_AREA)
        return small[:, :, None]
