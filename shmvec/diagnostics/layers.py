"""For `bench`: measures the time that goes to building an env, to each wrapper and to the env."""

import contextlib
import dis
import itertools
import re
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from shmvec import wrappers
from shmvec.diagnostics.runs import quiet_logger
from shmvec.fronts.vector import ShmVectorEnv
from shmvec.wrappers import versions

_NOTABLE = 0.1  # resets count as slow if they take more than this share of the steps' time
_CLIPS = {"TransformObservation": "ClipObservation", "TransformReward": "ClipReward"}


@dataclass
class Layer:
    """A row of the profile: a wrapper, the env itself, or the resets."""

    name: str
    # The time for each step of the outermost wrapper, without the layers inside this one.
    microseconds: float
    compiled: str | None  # the name of shmvec's compiled wrapper that can replace this layer


@dataclass
class Profile:
    layers: list[Layer]  # from the outside in
    imports: float  # seconds that only a process's first env takes
    start: float  # seconds to build and reset an env
    step: float  # seconds for a step, including its share of the resets
    computing: float  # the share of the env's time in which it uses a CPU
    round: int  # how many steps must be timed together, for the resets to get their share
    unseen_reset: float  # seconds for a reset, if it is slow and no episode has ended; else 0


def profile(make: Callable[[], gymnasium.Env], seconds: float) -> Profile:
    """Builds one env, and times its steps for `seconds`.

    This happens in a worker, so that later envs are not forked from a process that has built one.
    """
    with quiet_logger(), ShmVectorEnv([_Profiler]) as envs:
        (found,) = envs.call("run", make, seconds)
        if found.start < seconds:  # a second env shows how much of the first one's time was imports
            envs.call_async("time_start", make)
            try:
                (start,) = envs.call_wait(timeout=10 * seconds)
                found.imports, found.start = max(0, found.start - start), start
            except Exception:  # some simulators start only once in a process
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # the call may be pending
                    envs.close(timeout=1)
        return found


class _Profiler(gymnasium.Env):
    """A dummy env, whose methods build and time the user's env in the worker."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def time_start(self, make: Callable[[], gymnasium.Env]) -> float:
        began = time.perf_counter()
        with contextlib.closing(make()) as env:
            env.reset(seed=0)
            return time.perf_counter() - began

    def run(self, make: Callable[[], gymnasium.Env], seconds: float) -> Profile:
        began, used = time.perf_counter(), time.process_time()
        with contextlib.closing(make()) as env:
            built = time.perf_counter()
            env.reset(seed=0)
            start = time.perf_counter() - began
            layers, steps, resets = _time_layers(env, seconds)
            computing = (time.process_time() - used) / (time.perf_counter() - began)
        step = sum(layer.microseconds for layer in layers) / 1e6
        first_reset, together = began + start - built, 1
        unseen = first_reset if not resets and first_reset > _NOTABLE * steps * step else 0
        if resets:
            episode = round(steps / len(resets))
            share = float(np.median(resets)) / episode
            layers.append(Layer(f"reset, once in {episode} steps", 1e6 * share, None))
            # An episode takes one more call of step() than it has steps, for the autoreset.
            together = episode + 1 if share > _NOTABLE * step else 1
            step += share
        return Profile(layers, 0, start, step, computing, together, unseen)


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


def _time_layers(env: Any, seconds: float) -> tuple[list[Layer], int, list[float]]:
    """Steps the env for `seconds`, and times each of its layers.

    Returns the layers, a number of steps, and the seconds of each reset. The steps are those of the
    episodes that ended, or all steps if none ended. A layer's time is the median over the steps, so
    that the first steps and the disturbed ones do not count.
    """
    chain = [env]
    while isinstance(chain[-1], gymnasium.Wrapper):
        chain.append(chain[-1].env)
    timers = [_Timed(layer.step) for layer in chain]
    for layer, timer in zip(chain, timers, strict=True):
        layer.step = timer
    inner = _Timed(id)
    outer = _Timed(inner)  # shows what a timer adds to the layer around it
    env.action_space.seed(0)
    samples, resets, ended, deadline = [], [], 0, time.perf_counter() + seconds
    for action in itertools.cycle([env.action_space.sample() for _ in range(61)]):
        _, _, terminated, truncated, _ = env.step(action)
        outer(None)
        samples.append([timer.take() for timer in (*timers, outer, inner)])
        if terminated or truncated:
            ended, began = len(samples), time.perf_counter()
            env.reset()
            resets.append(time.perf_counter() - began)
            for timer in timers:
                timer.take()
        if time.perf_counter() > deadline:
            break
    calls, spent = np.transpose(samples, (2, 1, 0))
    own = spent[:-2]
    own[:-1] -= spent[1:-2] + calls[1:-2] * np.median(spent[-2] - spent[-1])
    layers = [
        Layer(type(layer).__name__, max(0.0, 1e6 * float(np.median(times))), _compiled(layer))
        for layer, times in zip(chain, own, strict=True)
    ]
    return layers, ended or len(samples), resets


def _compiled(layer: Any) -> str | None:
    name = type(layer).__name__
    if not versions.IS_TESTED or type(layer) is not getattr(gymnasium.wrappers, name, None):
        return None
    if name in _CLIPS and _only_clips(getattr(layer.func, "__code__", None)):
        name = _CLIPS[name]
    return f"shmvec.wrappers.{name}" if name in wrappers.__all__ else None


def _only_clips(code: Any) -> bool:
    """Whether this code calls `clip`, and neither calls nor computes anything else."""
    if code is None or set(code.co_names) - {"np", "numpy"} != {"clip"}:
        return False
    work = re.compile("CALL|BINARY|UNARY|COMPARE|INPLACE")
    return sum(bool(work.match(each.opname)) for each in dis.get_instructions(code)) == 1
