"""`evaluate_suite`, beside an AsyncVectorEnv for each task in turn.

    python bench/evaluation_suite.py busy
    MUJOCO_GL=osmesa python bench/evaluation_suite.py metaworld --episodes 4

The second needs Meta-World, as in examples/metaworld_suite.py, and so a venv of its own.
"""

import argparse
import contextlib
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from rich.console import Console
from rich.table import Table

import shmvec
from shmvec.wrappers import ActionChunk

sys.path.append(str(Path(__file__).parents[1] / "examples"))


class Sleeping(gymnasium.Env):
    """Steps of 20 ms and resets of 0.5 s. Its return is the time that its episode has taken."""

    observation_space, action_space = spaces.Box(0, 1, (16,)), spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        time.sleep(0.5)
        self.left, self.unpaid = self.np_random.integers(20, 101), 0.5
        return np.zeros(16, np.float32), {}

    def step(self, action: Any) -> Any:
        time.sleep(0.02)
        self.left, reward, self.unpaid = self.left - 1, self.unpaid + 0.02, 0
        return np.zeros(16, np.float32), reward, bool(self.left == 0), False, {}


def busy(episodes: int) -> Table:
    """The share of 8 envs' time that goes into the trials' own resets and steps."""

    def suite(tasks: int, **options: Any) -> Any:
        trials = [shmvec.Trial(seed % tasks, seed) for seed in range(episodes)]
        named = dict.fromkeys(range(tasks), Sleeping)
        return shmvec.evaluate_suite(named, policy, trials, num_envs=8, **options)

    def policy(observations: np.ndarray, rows: Any = None) -> np.ndarray:
        return np.zeros(len(observations), int)

    table = Table("", "seconds", "busy")
    for name, run in {
        "evaluate_suite, 1 task": partial(suite, 1),
        "evaluate_suite, 10 tasks": partial(suite, 10),
        "evaluate_suite, 10 tasks, check_seeds=False": partial(suite, 10, check_seeds=False),
        "evaluate": partial(shmvec.evaluate, Sleeping, policy, range(episodes), num_envs=8),
    }.items():
        start = time.perf_counter()
        worked = run().returns.sum()
        seconds = time.perf_counter() - start
        table.add_row(name, f"{seconds:.1f}", f"{worked / 8 / seconds:.0%}")
    return table


class EndsAtSuccess(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or bool(info["success"]), truncated, info


def metaworld(episodes: int) -> Table:
    """Every subject has as many envs as a task has episodes, and must give the same episodes."""
    import metaworld_suite as example

    def with_camera(env: gymnasium.Env) -> gymnasium.Env:
        image = spaces.Box(0, 255, (example.PIXELS, example.PIXELS, 3), np.uint8)
        space = spaces.Dict(image=image, state=env.observation_space)
        return gymnasium.wrappers.TransformObservation(env, partial(example.look, env), space)

    def make(task: str, chunks: bool) -> gymnasium.Env:
        env = EndsAtSuccess(example.make_env(task))
        env = gymnasium.wrappers.TimeLimit(env, example.MAX_STEPS)
        env = gymnasium.wrappers.RecordEpisodeStatistics(env)
        if not chunks:
            return with_camera(env)
        space = with_camera(env).observation_space
        return ActionChunk(env, example.CHUNK, example.look, observation_space=space)

    def in_turn(chunks: bool) -> list[int]:
        return [length for task in example.MT10_V3 for length in one_task(task, chunks)]

    def one_task(task: str, chunks: bool) -> list[int]:
        """The envs step together until each has finished its first episode."""
        lengths, step = np.zeros(episodes, int), 0
        envs = gymnasium.vector.AsyncVectorEnv([partial(make, task, chunks)] * episodes)
        with contextlib.closing(envs):
            observations, _ = envs.reset(seed=0)
            while not lengths.all():
                if chunks or step % example.CHUNK == 0:
                    plans = np.array([example.plan(task, each) for each in observations["state"]])
                actions = plans if chunks else plans[:, step % example.CHUNK]
                observations, _, terminated, truncated, infos = envs.step(actions)
                if (first := (terminated | truncated) & (lengths == 0)).any():
                    lengths[first] = infos["episode"]["l"][first]
                step += 1
        return lengths.tolist()

    def suite(chunks: bool, check: bool) -> list[int]:
        tasks = {task: partial(example.make_env, task) for task in example.MT10_V3}
        if not chunks:
            tasks = {task: lambda make=make: with_camera(make()) for task, make in tasks.items()}
        options = {"observe": example.look if chunks else None, "check_seeds": check}
        return example.evaluate(episodes, tasks, num_envs=episodes, **options).lengths.tolist()

    table, results = Table("", "seconds", "x the first"), []
    for name, run in {
        "AsyncVectorEnv for each task, a frame each step": partial(in_turn, False),
        "Chunks alone: the same with ActionChunk": partial(in_turn, True),
        "Scheduling alone: evaluate_suite, a frame each step": partial(suite, False, False),
        "Both: evaluate_suite with observe": partial(suite, True, False),
        "Both, and the check of the seeds": partial(suite, True, True),
    }.items():
        start = time.perf_counter()
        results.append((run(), seconds := time.perf_counter() - start))
        assert results[-1][0] == results[0][0], "they must play the same episodes"
        table.add_row(name, f"{seconds:.0f}", f"{results[0][1] / seconds:.2f}")
        print(f"{name}: {seconds:.0f} s", file=sys.stderr)
    table.caption = f"{len(results[0][0])} episodes, {sum(results[0][0])} steps"
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("which", choices=["busy", "metaworld"])
    parser.add_argument("--episodes", type=int, help="default: 160 in all, or 4 for each task")
    arguments = parser.parse_args()
    run, default = {"busy": (busy, 160), "metaworld": (metaworld, 4)}[arguments.which]
    Console(width=120).print(run(arguments.episodes or default))
