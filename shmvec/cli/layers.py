"""Where one env's time goes: to building it, to each wrapper and to the env itself."""

import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from shmvec import wrappers
from shmvec.fronts.vector import ShmVectorEnv

_CLIPS = {"TransformObservation": "ClipObservation", "TransformReward": "ClipReward"}


@dataclass
class Layer:
    name: str
    microseconds: float  # of its own, in each step of the outermost
    compiled: str | None  # the wrapper to use in its place


@dataclass
class Profile:
    layers: list[Layer]  # from the outside in
    imports: float  # seconds that only a process's first env takes
    start: float  # seconds to build and reset an env
    step: float
    computing: float  # the share of those in which it holds a CPU


def profile(make: Callable[[], gymnasium.Env], seconds: float) -> Profile:
    """In a worker, so that the envs to come are not forked from a process that has built one."""
    with ShmVectorEnv([_Profiler]) as envs:
        return envs.call("run", make, seconds)[0]


class _Profiler(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def run(self, make: Callable[[], gymnasium.Env], seconds: float) -> Profile:
        with contextlib.ExitStack() as stack:
            starts: list[float] = []
            while len(starts) < 2 and sum(starts) < seconds:
                began, used = time.perf_counter(), time.process_time()
                env = stack.enter_context(contextlib.closing(make()))
                env.reset(seed=0)
                starts.append(time.perf_counter() - began)
            layers = _time_layers(env, seconds)
            computing = (time.process_time() - used) / (time.perf_counter() - began)
        step = sum(layer.microseconds for layer in layers) / 1e6
        return Profile(layers, max(0, starts[0] - starts[-1]), starts[-1], step, computing)


class _Timed:
    """Stands in for a layer's `step`, and adds up the calls and their time."""

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self.step, self.calls, self.seconds = step, 0, 0.0

    def __call__(self, action: Any) -> Any:
        start = time.perf_counter()
        result = self.step(action)
        self.seconds += time.perf_counter() - start
        self.calls += 1
        return result

    def take(self) -> tuple[int, float]:
        taken, self.calls, self.seconds = (self.calls, self.seconds), 0, 0.0
        return taken


def _time_layers(env: Any, seconds: float) -> list[Layer]:
    """Medians over the steps, so that the first ones and the disturbed ones do not count."""
    chain = [env]
    while isinstance(chain[-1], gymnasium.Wrapper):
        chain.append(chain[-1].env)
    timers = [_Timed(layer.step) for layer in chain]
    for layer, timer in zip(chain, timers, strict=True):
        layer.step = timer
    inner = _Timed(id)
    outer = _Timed(inner)  # shows what a timer adds to the layer around it
    env.action_space.seed(0)
    samples, deadline = [], time.perf_counter() + seconds
    for action in itertools.cycle([env.action_space.sample() for _ in range(61)]):
        _, _, terminated, truncated, _ = env.step(action)
        outer(None)
        samples.append([timer.take() for timer in (*timers, outer, inner)])
        if time.perf_counter() > deadline:
            break
        if terminated or truncated:
            env.reset()
            for timer in timers:
                timer.take()
    calls, spent = np.transpose(samples, (2, 1, 0))
    own = spent[:-2]
    own[:-1] -= spent[1:-2] + calls[1:-2] * np.median(spent[-2] - spent[-1])
    return [
        Layer(type(layer).__name__, max(0.0, 1e6 * float(np.median(times))), _compiled(layer))
        for layer, times in zip(chain, own, strict=True)
    ]


def _compiled(layer: Any) -> str | None:
    name = type(layer).__name__
    if type(layer) is not getattr(gymnasium.wrappers, name, None):
        return None
    code = getattr(getattr(layer, "func", None), "__code__", None)
    if name in _CLIPS and code and set(code.co_names) - {"np", "numpy"} == {"clip"}:
        name = _CLIPS[name]
    return f"shmvec.wrappers.{name}" if name in wrappers.__all__ else None
