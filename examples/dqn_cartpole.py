"""Double DQN, whose replay buffer is fed by `transitions()`. It stops at a return of 200."""

import copy
from collections import deque

import numpy as np
import torch
from gymnasium.wrappers import RecordEpisodeStatistics
from torch import nn

import shmvec

ENVS, TOTAL, CAPACITY, UPDATES, MINIBATCH, GAMMA = 8, 256, 50_000, 64, 128, 0.99


class ReplayBuffer:
    def __init__(self) -> None:
        self.columns: list[torch.Tensor] = []
        self.added = 0

    def add(self, *arrays: np.ndarray) -> None:
        given = list(map(torch.from_numpy, arrays))
        self.columns = self.columns or [x.new_zeros(CAPACITY, *x.shape[1:]) for x in given]
        places = torch.arange(self.added, self.added + len(given[0])) % CAPACITY
        for column, values in zip(self.columns, given, strict=True):
            column[places] = values
        self.added += len(places)

    def sample(self) -> list[torch.Tensor]:
        places = torch.randint(min(self.added, CAPACITY), [MINIBATCH])
        return [column[places] for column in self.columns]


def main(envs: shmvec.ShmVectorEnv) -> None:
    layers = nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    network, buffer, returns = nn.Sequential(*layers), ReplayBuffer(), deque([0.0], maxlen=20)
    optimiser = torch.optim.Adam(network.parameters(), 1e-3)

    @torch.no_grad()
    def act(observations: np.ndarray, rows: shmvec.Rows) -> torch.Tensor:
        explores = torch.rand(len(rows)) < max(0.03, 1 - buffer.added / 8000)
        best = network(torch.from_numpy(observations)).argmax(1)
        return torch.where(explores, torch.randint_like(best, 2), best)

    envs.reset(seed=0)
    while np.mean(returns) < 200:
        rollout = envs.rollout(act, TOTAL, total_steps=TOTAL)
        buffer.add(*rollout.transitions()[:5])  # a truncation changes nothing for the targets
        if "episode" in rollout.infos:
            returns.extend(rollout.infos["episode"]["r"][rollout.infos["_episode"]])
        target = copy.deepcopy(network)
        for _ in range(UPDATES):
            states, actions, rewards, following, terminations = buffer.sample()
            with torch.no_grad():
                future = target(following).gather(1, network(following).argmax(1, True))[:, 0]
            goal = rewards.float() + GAMMA * ~terminations * future
            optimiser.zero_grad()
            nn.functional.huber_loss(
                network(states).gather(1, actions[:, None])[:, 0], goal
            ).backward()
            optimiser.step()
    print(f"reached a return of 200 in {buffer.added} steps")


if __name__ == "__main__":
    with shmvec.make_vec("CartPole-v1", ENVS, wrappers=[RecordEpisodeStatistics]) as envs:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        main(envs)
