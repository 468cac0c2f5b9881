"""The envs of the comparison. The synthetic ones cost almost nothing, so the transport shows."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import shmvec

EPISODE = 200


class Predrawn(gymnasium.Env):
    """Returns observations that were drawn beforehand, and ends every 200 steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, make_space: Callable[[], gymnasium.Space], info: bool = False) -> None:
        self.observation_space = make_space()
        self.observation_space.seed(0)
        self._observations = [self.observation_space.sample() for _ in range(4)]
        self._info = {"x": 0.5, "y": -1.5, "speed": 2.0, "lives": 3} if info else {}
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        return self._observations[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps = steps = self._steps + 1
        return self._observations[steps & 3], 1.0, steps == EPISODE, False, self._info.copy()


class Uneven(Predrawn):
    """A step sleeps for 1 ms, and one time in twenty for 30 ms."""

    def __init__(self) -> None:
        super().__init__(floats)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        time.sleep(0.030 if self.np_random.random() < 0.05 else 0.001)
        return super().step(action)


class Busy(Predrawn):
    """A step computes for `seconds`."""

    def __init__(self, seconds: float) -> None:
        super().__init__(floats)
        self._seconds = seconds

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        end = time.perf_counter() + self._seconds
        while time.perf_counter() < end:
            pass
        return super().step(action)


class LongTailed(Busy):
    """Episode n takes `LENGTHS[n]` steps. Without a seed, it is the env's next of its own share."""

    LENGTHS = np.ceil(np.random.default_rng(0).lognormal(3.5, 1.3, 128)).astype(int).tolist()

    def __init__(self, seconds: float, first: int = 0, envs: int = 1) -> None:
        super().__init__(seconds)
        self._share = itertools.cycle(self.LENGTHS[first::envs])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._length = next(self._share) if seed is None else self.LENGTHS[seed]
        return super().reset()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, *_, info = super().step(action)
        return observation, reward, self._steps == self._length, False, info


def floats(count: int = 16) -> spaces.Box:
    return spaces.Box(-1, 1, (count,), np.float32)


def image(*shape: int) -> spaces.Box:
    return spaces.Box(0, 255, shape, np.uint8)


def nested() -> spaces.Dict:
    """12 small leaves."""
    return spaces.Dict(
        arms=spaces.Tuple(
            spaces.Dict(angles=floats(7), speeds=floats(7), grip=spaces.Discrete(3)) for _ in "lr"
        ),
        base=spaces.Dict(position=floats(3), heading=floats(4), contacts=spaces.MultiBinary(4)),
        task=spaces.Tuple([spaces.Discrete(10), spaces.MultiDiscrete([4, 4]), floats(8)]),
    )


def cheetah_ppo(wrappers: Any) -> gymnasium.Env:
    """As CleanRL's PPO for continuous control wraps it."""
    env = wrappers.FlattenObservation(gymnasium.make("HalfCheetah-v5"))
    env = wrappers.ClipAction(gymnasium.wrappers.RecordEpisodeStatistics(env))
    env = clip_observation(wrappers, wrappers.NormalizeObservation(env))
    return wrappers.ClipReward(wrappers.NormalizeReward(env), -10, 10)


def clip_observation(wrappers: Any, env: gymnasium.Env) -> gymnasium.Env:
    if wrappers is shmvec.wrappers:
        return wrappers.ClipObservation(env, -10, 10)
    space = spaces.Box(-10, 10, env.observation_space.shape)
    return wrappers.TransformObservation(env, lambda each: np.clip(each, -10, 10), space)


def pong_stack(wrappers: Any) -> gymnasium.Env:
    env = wrappers.GrayscaleObservation(gymnasium.make("ale_py:ALE/Pong-v5"))
    return wrappers.FrameStackObservation(wrappers.ResizeObservation(env, (84, 84)), 4)


def atari(wrappers: Any) -> gymnasium.Env:
    env = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env), 4)


@dataclass
class Workload:
    label: str
    make: Callable[[], gymnasium.Env]
    envpool: dict[str, Any] | None = None  # the arguments that make EnvPool do the same work
    plain: Callable[[], gymnasium.Env] | None = None  # `make`, with Gymnasium's wrappers
    bare: str | None = None  # the workload without wrappers


def wrapped(label: str, stack: Callable[[Any], gymnasium.Env], **more: Any) -> Workload:
    ours, theirs = partial(stack, shmvec.wrappers), partial(stack, gymnasium.wrappers)
    return Workload(label, ours, plain=theirs, **more)


_RAW_PONG = {
    "task_id": "Pong-v5",
    "img_height": 210,
    "img_width": 160,
    "gray_scale": False,
    "stack_num": 1,
    "repeat_action_probability": 0.25,
}

WORKLOADS = {
    "floats": Workload("16 floats", partial(Predrawn, floats)),
    "nested": Workload("nested, 12 leaves", partial(Predrawn, nested)),
    "info": Workload("16 floats, info of 4", partial(Predrawn, floats, info=True)),
    "frames": Workload("4x84x84 uint8", partial(Predrawn, partial(image, 4, 84, 84))),
    "camera": Workload("480x640x3 uint8", partial(Predrawn, partial(image, 480, 640, 3))),
    "cartpole": Workload(
        "CartPole-v1", partial(gymnasium.make, "CartPole-v1"), {"task_id": "CartPole-v1"}
    ),
    "cheetah": Workload(
        "HalfCheetah-v5", partial(gymnasium.make, "HalfCheetah-v5"), {"task_id": "HalfCheetah-v5"}
    ),
    "pong": Workload("ALE/Pong-v5", partial(gymnasium.make, "ale_py:ALE/Pong-v5"), _RAW_PONG),
}

WRAPPED = {
    "cheetah_ppo": wrapped("HalfCheetah-v5, as for PPO", cheetah_ppo, bare="cheetah"),
    "pong_stack": wrapped("Pong: gray, 84x84, stack of 4", pong_stack, bare="pong"),
    "atari": wrapped(
        "Pong: AtariPreprocessing, stack of 4",
        atari,
        envpool={"task_id": "Pong-v5", "repeat_action_probability": 0.25},
    ),
}
