"""PPO for continuous control, on rollouts that never wait for the slowest env.

python examples/ppo_continuous.py [--env HalfCheetah-v5] [--updates 50] [--seed 0]
"""

import argparse
import time
from collections import deque
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import from_numpy, nn

import shmvec
from shmvec import wrappers

ENVS, TOTAL, EPOCHS, MINIBATCHES = 16, 2048, 10, 4
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2


def make_env(env_id: str) -> gymnasium.Env:
    env = wrappers.FlattenObservation(gymnasium.make(env_id))
    env = wrappers.ClipAction(gymnasium.wrappers.RecordEpisodeStatistics(env))
    env = wrappers.ClipObservation(wrappers.NormalizeObservation(env), -10, 10)
    return wrappers.ClipReward(wrappers.NormalizeReward(env, GAMMA), -10, 10)


class Agent(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.mean, self.critic = (
            nn.Sequential(
                nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, size)
            )
            for size in (outputs, 1)
        )
        self.log_std = nn.Parameter(torch.zeros(outputs))

    def log_prob(self, noise: torch.Tensor) -> torch.Tensor:
        """Of an action that is `noise` standard deviations from the mean, up to a constant."""
        return (-noise.square() / 2 - self.log_std).sum(-1)

    @torch.no_grad()
    def forward(self, observations: np.ndarray, rows: shmvec.Rows) -> torch.Tensor:
        mean = self.mean(from_numpy(observations))
        rows.keep(log_prob=self.log_prob(noise := torch.randn_like(mean)))
        return mean + noise * self.log_std.exp()


def learn(agent: Agent, optimiser: torch.optim.Optimizer, rollout: shmvec.Rollout) -> None:
    steps = rollout.lengths.max()
    values = agent.critic(from_numpy(rollout.observations[: steps + 1]))[..., 0].detach().numpy()
    # An entry that is not valid gets no advantage, and so passes none on to the one before it.
    advantages = np.zeros_like(values)
    for t in reversed(range(steps)):
        future = ~rollout.terminations[t] * (values[t + 1] + LAMBDA * advantages[t + 1])
        advantages[t] = rollout.valid[t] * (rollout.rewards[t] + GAMMA * future - values[t])
    columns = rollout.observations, rollout.actions, rollout.extras["log_prob"], advantages, values
    batch = [from_numpy(each[:steps][rollout.valid[:steps]]) for each in columns]
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(batch[0])).tensor_split(MINIBATCHES):
            state, action, old, advantage, value = (each[rows] for each in batch)
            error = agent.critic(state)[:, 0] - value - advantage
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            ratio = (agent.log_prob((action - agent.mean(state)) / agent.log_std.exp()) - old).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            optimiser.zero_grad()
            (error.square().mean() / 2 - gain.mean()).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5, foreach=True)
            optimiser.step()


def train(envs: Any, updates: int, seed: int, **options: Any) -> tuple[Agent, float, float]:
    """Returns the agent, its latest mean return, and the seconds spent in `rollout(**options)`."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    agent = Agent(envs.single_observation_space.shape[0], envs.single_action_space.shape[0])
    optimiser = torch.optim.Adam(agent.parameters(), 5e-4, fused=True)
    envs.reset(seed=seed * ENVS)
    returns, seconds = deque(maxlen=ENVS), 0.0
    for _ in range(updates):
        began = time.perf_counter()
        rollout = envs.rollout(agent, **options)
        seconds += time.perf_counter() - began
        if "episode" in rollout.infos:
            returns.extend(rollout.infos["episode"]["r"][rollout.infos["_episode"]])
        learn(agent, optimiser, rollout)
    return agent, np.mean(returns or np.nan), seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--updates", type=int, default=50, help=f"of {TOTAL} steps each")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with shmvec.ShmVectorEnv([partial(make_env, given.env)] * ENVS, num_workers="auto") as envs:
        _, score, seconds = train(envs, given.updates, given.seed, steps=TOTAL, total_steps=TOTAL)
    print(f"return {score:.0f}, after {seconds:.1f} s in rollouts")
