"""Draws what each worker does in a loop of `step()`, and in a rollout of the same steps.

    python bench/timeline.py docs/design/timeline.png

The bars are measured times of a real run. The envs and the policy sleep instead of computing, so
that each worker has a CPU to itself on any machine.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import shmvec

ENVS, STEPS = 6, 40
SECONDS = {"step": 0.004, "reset": 0.04, "policy": 0.001}
COLOURS = {"step": "#0b5cad", "reset": "#e08e0b", "policy": "#3a9d5d"}

Spans = list[tuple[str, float, float]]  # what was done, from when, and until when


@contextmanager
def working(spans: Spans, kind: str) -> Iterator[None]:
    start = time.monotonic()  # all processes share this clock
    time.sleep(SECONDS[kind])
    yield
    spans.append((kind, start, time.monotonic()))


class Timed(gymnasium.Env):
    """Its episodes take 10 to 30 steps, and it notes when each call starts and ends."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(1)

    def __init__(self) -> None:
        self.spans: Spans = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        with working(self.spans, "reset"):
            super().reset(seed=seed)
            self.left = self.np_random.integers(10, 31)
        return 0, {}

    def step(self, action: Any) -> Any:
        with working(self.spans, "step"):
            self.left -= 1
        return 0, 0.0, bool(self.left == 0), False, {}


def measure(as_rollout: bool) -> list[Spans]:
    """Returns the policy's spans and then each env's, in milliseconds from the first step."""
    calls: Spans = []

    def policy(observations: np.ndarray, rows: Any = None) -> np.ndarray:
        with working(calls, "policy"):
            return np.zeros(len(observations), int)

    with shmvec.ShmVectorEnv([Timed] * ENVS, autoreset_mode="SameStep") as envs:
        observations, _ = envs.reset(seed=0)
        zero = time.monotonic()
        if as_rollout:
            envs.rollout(policy, STEPS)
        else:
            for _ in range(STEPS):
                observations = envs.step(policy(observations))[0]
        lanes = [calls, *(spans[1:] for spans in envs.get_attr("spans"))]
    return [[(kind, 1e3 * (a - zero), 1e3 * (b - zero)) for kind, a, b in lane] for lane in lanes]


def draw(path: Path) -> None:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    runs = {"A loop of step()": measure(False), "rollout()": measure(True)}
    for axes, (title, lanes) in zip(figure.subplots(2, sharex=True), runs.items(), strict=True):
        for row, lane in enumerate(lanes):
            bars = [(start, end - start) for _, start, end in lane]
            colours = [COLOURS[kind] for kind, _, _ in lane]
            axes.broken_barh(bars, (row - 0.4, 0.8), color=colours, edgecolor="white", lw=0.3)
        took = max(lane[-1][2] for lane in lanes)
        axes.set_title(f"{title}: {STEPS} steps of each env in {took:.0f} ms", loc="left")
        axes.set_yticks(range(ENVS + 1), ["policy", *(f"worker {env}" for env in range(ENVS))])
        axes.invert_yaxis()
    axes.set(xlabel="Milliseconds. White is idle. The envs and the policy sleep.", xlim=0)
    axes.legend(handles=[Patch(color=colour, label=kind) for kind, colour in COLOURS.items()])
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="the picture to write")
    draw(parser.parse_args().out)
