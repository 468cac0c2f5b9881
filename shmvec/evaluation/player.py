"""In the worker: runs a trial's steps, keeps its score, and ends it at a success or a limit."""

import contextlib
import os
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space, iterate

from shmvec.compat.foreign import single_agent
from shmvec.engine import as_reward, seed_globals, sendable
from shmvec.errors import OLD_STYLE, ScoringError
from shmvec.evaluation.video import Video
from shmvec.native.leaf import Leaf
from shmvec.native.message import needs_pickle
from shmvec.spaces.inference import space_of
from shmvec.spaces.tree import map_leaves
from shmvec.wrappers.chunks import Observe, run_chunk


@dataclass(frozen=True)
class Rules:
    """How every trial is played. These are the arguments of `evaluate_suite`."""

    max_steps: int | None = None
    success: str | Callable[[Any], Any] | None = None
    chunk: int | None = None
    observe: Observe | None = None
    videos: str | None = None
    reward_shape: tuple[int, ...] | None = None


class Score(NamedTuple):
    """The result of a finished trial."""

    total: Any  # the sum of the rewards
    length: int
    terminated: bool
    success: bool
    info: dict[str, Any]


class Player:
    """Wraps the user's env, and is what the engine steps during an evaluation.

    The last step of a trial has the Score's fields as info["score"]. The other steps have empty
    infos, or once the policy has asked for the env's infos, those as info["info"]. The reward of a
    step is the return so far, which the seed check compares.
    """

    def __init__(self, env_fn: Callable[[], Any], rules: Rules, caller: int) -> None:
        self.env = env = env_fn()
        self._rules = rules
        # Global generators are only seeded in a worker, since the caller's belong to the user.
        self._owns_process = os.getpid() != caller
        shape = rules.reward_shape
        self._as_reward = Leaf("reward", np.float32, shape).conform if shape else as_reward
        self._video: Video | None = None
        self._observation: Any = None  # the last observation that the policy was given
        self._info: Any = {}  # the info that came with it
        self._peeked = self._shares_infos = False
        try:
            single_agent(env)
            self.unwrapped = getattr(env, "unwrapped", env)
            self.metadata, self.render_mode = env.metadata, env.render_mode
            self.observation_space, self.action_space = env.observation_space, env.action_space
            if rules.chunk:
                self.action_space = batch_space(env.action_space, rules.chunk)
        except Exception:
            with contextlib.suppress(Exception):
                env.close()
            raise

    def peek(self, seed: int, keywords: Mapping[str, Any]) -> Space:
        """Resets the env early, to find the space of what `observe` returns.

        The next call of `reset` then only returns this reset's observation.
        """
        observation, _ = self.reset(seed, **keywords)
        self._peeked = True
        return space_of(observation, "the result of observe")

    def share_infos(self) -> Any:
        """Returns the last info. The trial's later steps bring theirs along."""
        self._shares_infos = True
        return self._shown()["info"]

    def reset(
        self, seed: int, video: str | None = None, infos: bool = False, **options: Any
    ) -> tuple[Any, dict]:
        self._shares_infos = infos
        if self._peeked:
            self._peeked = False
        else:
            self._begin(seed, video, options)
        return self._observation, self._shown()

    def _begin(self, seed: int, video: str | None, options: dict[str, Any]) -> None:
        if self._owns_process:
            seed_globals(seed)
        result = self.env.reset(seed=seed, **options)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise ValueError(f"reset() must return (observation, info){OLD_STYLE}")
        self._length, self._succeeded = 0, False
        self._total = np.zeros(shape) if (shape := self._rules.reward_shape) else 0.0
        if video is not None:
            self._video = Video(video, self.env.render(), (self.metadata or {}).get("render_fps"))
        self._look(*result)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        try:
            if self._rules.chunk:
                result = run_chunk(self._step_once, iterate(self.action_space, action))
            else:
                result = self._step_once(action)
            observation, _, terminated, truncated, info = result
            if not (terminated or truncated):
                self._look(observation, info)
                return self._observation, self._total, False, False, self._shown()
        except Exception:
            with contextlib.suppress(Exception):  # the env's error is the one to report
                self._end_video(keep=True)
            raise
        self._end_video(keep=self._rules.videos == "all" or not self._succeeded)
        # The policy never sees a trial's last observation, so `observe`, which may render, is not
        # called for it.
        if self._rules.observe is None:
            self._observation = observation
        score = self._total, self._length, bool(terminated), self._succeeded, info
        return self._observation, self._total, terminated, truncated, {"score": score}

    def close(self) -> None:
        try:
            if self._video is not None:
                self._video.abandon()
        finally:
            self.env.close()

    def _step_once(self, action: Any) -> tuple[Any, ...]:
        result = self.env.step(action)
        if len(result) != 5:
            raise ValueError(
                "step() must return (observation, reward, terminated, truncated, info), not "
                f"{len(result)} values{OLD_STYLE}"
            )
        observation, reward, terminated, truncated, info = result
        self._total += self._as_reward(reward)
        self._length += 1
        if self._video is not None:
            self._video.add(self.env.render())
        if (success := self._rules.success) is not None:
            self._succeeded = _as_success(
                success(self.env) if callable(success) else info.get(success, False)
            )
        cut = self._succeeded or self._length == self._rules.max_steps
        return observation, 0.0, terminated, truncated or cut, info

    def _shown(self) -> dict[str, Any]:
        """The checks take infos that the policy may never read, so no value must make that fail."""
        if not self._shares_infos:
            return {}
        return {
            "info": map_leaves(lambda x: sendable(x) if needs_pickle(x) else x, self._info or {})
        }

    def _look(self, observation: Any, info: Any) -> None:
        observe, self._info = self._rules.observe, info
        self._observation = observation if observe is None else observe(self.env, observation)

    def _end_video(self, keep: bool) -> None:
        video, self._video = self._video, None
        if video is not None:
            video.finish(keep)


def _as_success(value: Any) -> bool:
    """`value` as a bool. Anything but True, False, 1 or 0 raises ScoringError.

    With Python's `bool`, a dict of flags, a distance and NaN would all count as successes.
    """
    if value is False or value is True:
        return value
    with contextlib.suppress(TypeError, ValueError):
        if (number := np.asarray(value).item()) in (0, 1):
            return bool(number)
    raise ScoringError(f"a success must be True, False, 1 or 0, not {reprlib.repr(value)}")
