"""Compares speeds on a noisy machine.

The subjects take turns, each running for a short window. A subject's speed is the median of its
windows that were least disturbed.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import psutil

WINDOW = 0.2

Key = TypeVar("Key")
# A subject is something to time. It runs for about the given number of seconds, and returns its env
# steps per second.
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


def stepping(envs: Any, seed: int = 0, together: int = 1) -> Subject:
    """A subject that steps a Gymnasium vector env, with random actions that are drawn beforehand.

    In each window, the number of steps is a multiple of `together`.
    """
    envs.reset(seed=seed)
    envs.action_space.seed(seed)
    actions = itertools.cycle([envs.action_space.sample() for _ in range(61)])
    step, draw = envs.step, actions.__next__

    def several() -> None:
        for _ in range(together):
            _held = step(draw())

    return repeating(several if together > 1 else lambda: step(draw()), envs.num_envs * together)


class Rate(NamedTuple):
    median: float  # env steps per second
    # The distance between the quartiles of the windows' rates, as a share of their median. It is
    # None if there was only one window.
    spread: float | None


def measure(
    subjects: Mapping[Key, Subject], seconds: float, report: Callable[[float], Any] = float
) -> dict[Key, Rate]:
    """Times each subject at least once. `report` is told the fraction of `seconds` used."""
    windows: dict[Key, list[tuple[float, float]]] = {key: [] for key in subjects}
    window = min(WINDOW, seconds / (5 * len(subjects)))
    start, lengths = time.monotonic(), dict.fromkeys(subjects, 0.0)
    for subject in subjects.values():
        subject(window / 4)  # a warm-up, which touches the pages and fills the caches
    for key, subject in itertools.cycle(subjects.items()):
        began, stolen = time.monotonic(), _stolen()
        if windows[key] and began + lengths[key] > start + seconds:
            break
        rate = subject(window)
        windows[key].append((_stolen() - stolen, rate))
        lengths[key] = time.monotonic() - began
        report((began + lengths[key] - start) / seconds)
    return {key: Rate(_undisturbed_median(found), _spread(found)) for key, found in windows.items()}


def compare(subjects: Mapping[Key, Subject], seconds: float) -> dict[Key, float]:
    """Each subject's env steps per second."""
    return {key: rate.median for key, rate in measure(subjects, seconds).items()}


def _spread(windows: list[tuple[float, float]]) -> float | None:
    if len(windows) < 2:
        return None
    low, middle, high = statistics.quantiles([rate for _, rate in windows], method="inclusive")
    return (high - low) / middle


def _stolen() -> float:
    """The CPU time that the hypervisor has given to other virtual machines, in seconds."""
    return float(getattr(psutil.cpu_times(), "steal", 0))


def _undisturbed_median(windows: list[tuple[float, float]]) -> float:
    """The median rate of the windows in which no CPU time was stolen.

    If there are fewer than three such windows, the three that lost least are used.
    """
    limit = sorted(stolen for stolen, _ in windows)[:3][-1]
    return statistics.median(rate for stolen, rate in windows if stolen <= limit + 1e-6)
