"""What a snapshot costs, beside replaying an episode from its start."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from suites import Options, Results, total_pss

import shmvec

ENVS = {"pong": "ale_py:ALE/Pong-v5", "cheetah": "HalfCheetah-v5"}
REPLAYED = 2000


def _milliseconds(ways: dict[str, Callable[[], Any]], turns: int) -> dict[str, float]:
    found: dict[str, list[float]] = {name: [] for name in ways}
    for name, way in [*ways.items()] * turns:
        start = time.perf_counter()
        _held = way()
        found[name].append(1e3 * (time.perf_counter() - start))
        del _held
        time.sleep(0.02)  # in which a dropped snapshot's process ends
    return {name: statistics.median(each) for name, each in found.items()}


def _measure(env_id: str, turns: int) -> dict[str, float]:
    make = partial(shmvec.ShmVectorEnv, [partial(gymnasium.make, env_id)])
    with make() as envs, make() as plain:  # an env's steps are slower once it has had a snapshot
        actions = [envs.action_space.sample() for _ in range(REPLAYED)]

        def replay(envs: shmvec.ShmVectorEnv) -> None:
            envs.reset()
            for action in actions:
                envs.step(action)

        replay(envs)
        snapshot, observation = envs.snapshot(0), np.array(envs.observations[0])
        ways = {
            "replay": partial(replay, plain),
            "replay in a copy": partial(replay, envs),
            "snapshot": partial(envs.snapshot, 0),
            "restore": partial(envs.restore, snapshot),
            "restore and step": lambda: (envs.restore(snapshot), envs.step(actions[0])),
            "with a seed": partial(envs.restore, snapshot, seed=0),
            "set_state": partial(envs.set_state, lambda env, state: state, [observation]),
        }
        results, before, kept = _milliseconds(ways, turns), total_pss(), []
        for action in actions[:100]:
            envs.step(action)
            kept.append(envs.snapshot(0))
        return results | {"MiB of 100": (total_pss() - before) / 2**20}


def snapshots(options: Options) -> Results:
    """Milliseconds for one row, and the PSS of 100 snapshots that are a step apart."""
    return {key: _measure(ENVS[key], options.windows) for key in options.workloads(ENVS)}
