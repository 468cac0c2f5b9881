"""The PPO of examples/ppo_continuous.py, from start to finish."""

import functools
import runpy
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from suites import Options, Results

import shmvec

ENVS, STEPS = 16, 128
WITH_TOTAL = {"steps": ENVS * STEPS, "total_steps": ENVS * STEPS}


@functools.cache
def example() -> dict[str, Any]:
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "ppo_continuous.py"))


def with_gymnasiums_wrappers(env_id: str) -> gymnasium.Env:
    env = wrappers.FlattenObservation(gymnasium.make(env_id))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(wrappers.RecordEpisodeStatistics(env)))
    env = wrappers.TransformObservation(env, lambda each: np.clip(each, -10, 10), None)
    return wrappers.ClipReward(wrappers.NormalizeReward(env, 0.99), -10, 10)


class Stepped(gymnasium.vector.VectorWrapper):
    """Gives a Gymnasium vector env as much of `rollout` as the example uses."""

    def reset(self, **keywords: Any) -> Any:
        self.last, self.ended = self.env.reset(**keywords)[0], np.zeros(ENVS, bool)

    def rollout(self, policy: Callable[..., Any], steps: int) -> Any:
        observations, results, kept = [self.last], [], []
        rows = SimpleNamespace(keep=lambda log_prob: kept.append(log_prob.numpy()))
        for _ in range(steps):
            actions = policy(self.last, rows).numpy()
            self.last, rewards, terminated, truncated, infos = self.env.step(actions)
            returns = infos.get("episode", {}).get("r", np.zeros(ENVS))
            valid, self.ended = ~self.ended, terminated | truncated
            observations.append(self.last)
            results.append((actions, rewards, terminated, valid, returns, self.ended))
        *columns, returns, ended = map(np.stack, zip(*results, strict=True))
        return SimpleNamespace(
            **dict(zip(["actions", "rewards", "terminations", "valid"], columns, strict=True)),
            observations=np.stack(observations),
            infos={"episode": {"r": returns}, "_episode": ended},
            extras={"log_prob": np.stack(kept)},
            lengths=np.full(ENVS, steps),
        )


def train_on(stack: str, env_id: str, updates: int) -> dict[str, Any]:
    """`stack` is "sync", "async", "shmvec", or "whole" for shmvec with whole batches."""
    start, options = time.perf_counter(), {"steps": STEPS}
    if stack in ("sync", "async"):
        vector_env = SyncVectorEnv if stack == "sync" else AsyncVectorEnv
        envs: Any = Stepped(vector_env([lambda: with_gymnasiums_wrappers(env_id)] * ENVS))
    else:
        make = functools.partial(example()["make_env"], env_id)
        envs = shmvec.ShmVectorEnv([make] * ENVS, num_workers="auto")
        options = WITH_TOTAL if stack == "shmvec" else options | {"batch_size": ENVS}
    with closing(envs):
        agent, score, seconds = example()["train"](envs, updates, 0, **options)
    weights = b"".join(each.detach().numpy().tobytes() for each in agent.parameters())
    whole = time.perf_counter() - start
    return {"rollouts": seconds, "whole": whole, "return": score, "weights": weights}


def training(options: Options) -> Results:
    """Seconds for 25 updates on HalfCheetah, as the median of three."""
    runs: dict[str, list[dict[str, Any]]] = {"sync": [], "async": [], "shmvec": [], "whole": []}
    for name in [*runs] * 3:
        runs[name].append(train_on(name, "HalfCheetah-v5", 25))
    if len({run["weights"] for name in ("sync", "async", "whole") for run in runs[name]}) > 1:
        raise AssertionError("the weights differ")
    return {
        part: {stack: statistics.median(run[part] for run in each) for stack, each in runs.items()}
        for part in ("rollouts", "whole")
    }


class OneSlow(gymnasium.Wrapper):
    """Env 0 takes 3 ms longer for each step."""

    def step(self, action: Any) -> Any:
        if shmvec.env_index() == 0:
            time.sleep(0.003)
        return self.env.step(action)


def uneven_training(options: Options) -> Results:
    """The return and the seconds of 60 updates on HalfCheetah, of whose 16 envs one is slow."""
    make, results = example()["make_env"], {}
    for seed in range(3):
        for name, way in {"rollout": {"steps": STEPS}, "total_steps": WITH_TOTAL}.items():
            start = time.perf_counter()
            with shmvec.ShmVectorEnv([lambda: OneSlow(make("HalfCheetah-v5"))] * ENVS) as envs:
                score = example()["train"](envs, 60, seed, **way)[1]
            results[f"{name}, seed {seed}"] = {
                "return": score,
                "seconds": time.perf_counter() - start,
            }
    return results
