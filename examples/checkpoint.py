"""A run that can be killed and resumed: python examples/checkpoint.py FILE [--steps N]

It prints a checksum of every tenth batch. The checksums are the same however often the run is
killed.
"""

import argparse
import os
import pickle
import zlib
from pathlib import Path
from typing import Any

import gymnasium
import mujoco
import numpy as np

import shmvec
from shmvec import wrappers

# Pickling a MuJoCo env keeps only its constructor's arguments, so the state to save is listed here.
ATTRIBUTES = "obs_rms", "return_rms", "discounted_reward", "_elapsed_steps"
# Unlike qpos and qvel alone, this state includes the solver's warm start.
PHYSICS = mujoco.mjtState.mjSTATE_INTEGRATION
POSITIONS = "xpos", "xipos"  # Ant and Humanoid read these before a step computes them anew


def make_env() -> gymnasium.Env:
    env = gymnasium.make("Ant-v5", max_episode_steps=30)
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))


def save(env: Any) -> dict[str, Any]:
    model, data = env.unwrapped.model, env.unwrapped.data
    physics = np.empty(mujoco.mj_stateSize(model, PHYSICS))
    mujoco.mj_getState(model, data, physics, PHYSICS)
    attributes = {name: env.get_wrapper_attr(name) for name in ATTRIBUTES}
    positions = {name: getattr(data, name) for name in POSITIONS}
    return dict(physics=physics, positions=positions, random=env.np_random, attributes=attributes)


def restore(env: Any, state: dict[str, Any]) -> None:
    mujoco.mj_setState(env.unwrapped.model, env.unwrapped.data, state["physics"], PHYSICS)
    for name, value in state["positions"].items():
        getattr(env.unwrapped.data, name)[:] = value
    env.unwrapped.np_random = state["random"]
    for name, value in state["attributes"].items():
        env.set_wrapper_attr(name, value)


def write_whole(file: Path, checkpoint: Any) -> None:
    """Writes the checkpoint under another name first, so that a kill leaves the previous one."""
    with open(f"{file}.part", "wb") as part:
        pickle.dump(checkpoint, part)
        part.flush()
        os.fsync(part.fileno())
    os.replace(part.name, file)


def run(file: Path, steps: int) -> None:
    # With same-step resets, no env is between two episodes when it is saved.
    with shmvec.ShmVectorEnv([make_env] * 4, autoreset_mode="SameStep", num_workers="auto") as envs:
        done, random, (observations, _) = 0, np.random.default_rng(0), envs.reset(seed=0)
        if file.exists():
            done, random, observations, states = pickle.loads(file.read_bytes())
            for index, state in enumerate(states):
                envs.apply(restore, state, indices=index)
        for step in range(done + 1, steps + 1):
            actions = np.tanh(observations[:, :8] + random.normal(size=(4, 8)))
            observations, rewards, *_ = envs.step(actions)
            if step % 10 == 0:
                print(f"step {step} {zlib.crc32(observations.tobytes() + rewards.tobytes()):08x}")
            if step % 100 == 0:
                write_whole(file, (step, random, observations, envs.apply(save)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--steps", type=int, default=100_000)
    run(**vars(parser.parse_args()))
