"""Compares speeds on a noisy machine: short windows in turn, and medians of the undisturbed."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import psutil

WINDOW = 0.2

Key = TypeVar("Key")
# Works for about this many seconds, and returns its env steps per second.
Subject = Callable[[float], float]


def repeating(step: Callable[[], Any], env_steps: int) -> Subject:
    def run(seconds: float) -> float:
        clock, calls = time.perf_counter, 0
        start = now = clock()
        while now - start < seconds:
            _held = step()  # a training loop holds the last result during the next step
            calls += 1
            now = clock()
        return calls * env_steps / (now - start)

    return run


def stepping(envs: Any, seed: int = 0) -> Subject:
    """A Gymnasium vector env, with random actions that are drawn beforehand."""
    envs.reset(seed=seed)
    envs.action_space.seed(seed)
    actions = itertools.cycle([envs.action_space.sample() for _ in range(61)])
    step, draw = envs.step, actions.__next__
    return repeating(lambda: step(draw()), envs.num_envs)


def compare(
    subjects: Mapping[Key, Subject], seconds: float, report: Callable[[float], Any] = float
) -> dict[Key, float]:
    """Each subject's env steps per second. `report` is told the fraction of `seconds` used."""
    windows: dict[Key, list[tuple[float, float]]] = {key: [] for key in subjects}
    window = min(WINDOW, seconds / (3 * len(subjects)))
    start = time.monotonic()
    for subject in subjects.values():
        subject(window / 4)  # touches the pages and fills the caches
    while True:
        for key, subject in subjects.items():
            stolen = _stolen()
            rate = subject(window)
            windows[key].append((_stolen() - stolen, rate))
            report(used := (time.monotonic() - start) / seconds)
        if used >= 1:
            return {key: _undisturbed_median(found) for key, found in windows.items()}


def _stolen() -> float:
    """CPU time that the hypervisor has given to others."""
    return float(getattr(psutil.cpu_times(), "steal", 0))


def _undisturbed_median(windows: list[tuple[float, float]]) -> float:
    """Of the windows without steal; if there are fewer than three, of those with the least."""
    limit = sorted(stolen for stolen, _ in windows)[:3][-1]
    return statistics.median(rate for stolen, rate in windows if stolen <= limit + 1e-6)
