"""Records an expert, clones it from the files, and evaluates the clone.

python examples/clone_cartpole.py FOLDER
"""

import sys
from collections.abc import Callable
from functools import partial

import gymnasium
import numpy as np
import torch

import shmvec
from shmvec.recording import Dataset, Recorder

make_env = partial(gymnasium.make, "CartPole-v1")


def expert(observations: np.ndarray) -> np.ndarray:
    return (observations @ [0.5, 1.0, 10.0, 2.0] > 0).astype(int)


def record(folder: str) -> None:
    envs = shmvec.ShmVectorEnv([make_env] * 16, num_workers="auto")
    with Recorder(envs, folder, metadata={"policy": "linear expert"}) as recorder:
        observations, _ = recorder.reset(seed=0)
        for _ in range(1100):
            observations, *_ = recorder.step(expert(observations))


def clone(dataset: Dataset) -> Callable[[np.ndarray], torch.Tensor]:
    episodes = [dataset[i] for i in np.flatnonzero(dataset.returns >= 475)]
    observations = torch.from_numpy(np.concatenate([e.observations[:-1] for e in episodes]))
    actions = torch.from_numpy(np.concatenate([e.actions for e in episodes]))
    scale = observations.std(0)
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    for rows in torch.randint(len(actions), (1000, 256)):
        loss = torch.nn.functional.cross_entropy(network(observations[rows] / scale), actions[rows])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return lambda batch: network(torch.from_numpy(batch) / scale).argmax(1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    record(folder := sys.argv[1])
    dataset = Dataset(folder)
    print(f"{len(dataset)} episodes and {dataset.lengths.sum()} steps of {dataset.metadata}")
    for name, policy in {"expert": expert, "clone": clone(dataset)}.items():
        result = shmvec.evaluate(make_env, policy, seeds=range(1000, 1050))
        print(f"{name}: mean return {result.returns.mean():.0f}")
