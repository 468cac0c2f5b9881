"""PPO for continuous control, on shmvec or on Gymnasium alone. All three end with equal weights.

python examples/ppo_continuous.py [shmvec|sync|async] [--env HalfCheetah-v5] [--updates 50]
"""

import argparse
import hashlib
import time
from collections import deque
from functools import partial
from types import ModuleType

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import nn

import shmvec

ENVS, HORIZON, EPOCHS, MINIBATCH = 16, 128, 10, 512
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2
STACKS = {
    "shmvec": (partial(shmvec.ShmVectorEnv, num_workers="auto"), shmvec.wrappers),
    "sync": (SyncVectorEnv, gymnasium.wrappers),
    "async": (AsyncVectorEnv, gymnasium.wrappers),
}


def make_env(env_id: str, wrappers: ModuleType) -> gymnasium.Env:
    env = wrappers.FlattenObservation(gymnasium.make(env_id))
    env = wrappers.ClipAction(gymnasium.wrappers.RecordEpisodeStatistics(env))
    env = wrappers.NormalizeObservation(env)
    if wrappers is shmvec.wrappers:
        env = wrappers.ClipObservation(env, -10, 10)
    else:
        env = wrappers.TransformObservation(env, lambda each: np.clip(each, -10, 10), None)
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

    def log_prob(self, states: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        policy = torch.distributions.Normal(self.mean(states), self.log_std.exp())
        return policy.log_prob(actions).sum(-1)


@torch.no_grad()
def roll_out(
    envs: VectorEnv, agent: Agent, first: np.ndarray, returns: deque
) -> list[torch.Tensor]:
    """States, with the one after the last step; actions; rewards; and whether episodes go on."""
    states, steps = [first], []
    for noise in torch.randn(HORIZON, *envs.action_space.shape) * agent.log_std.exp():
        actions = (agent.mean(torch.from_numpy(states[-1])) + noise).numpy()
        after, rewards, terminated, truncated, infos = envs.step(actions)
        if (done := terminated | truncated).any():
            returns.extend(infos["final_info"]["episode"]["r"][done])
            for env in np.flatnonzero(~terminated & truncated):  # a time limit is no failure
                final = torch.from_numpy(infos["final_obs"][env])
                rewards[env] += GAMMA * agent.critic(final).item()
        states.append(after)
        steps.append((actions, rewards, ~done))
    return [
        torch.from_numpy(np.stack(each)).float() for each in (states, *zip(*steps, strict=True))
    ]


def learn(agent: Agent, optimiser: torch.optim.Optimizer, rollout: list[torch.Tensor]) -> None:
    states, actions, rewards, going = rollout
    with torch.no_grad():
        values, advantages = agent.critic(states)[..., 0], torch.zeros(HORIZON + 1, ENVS)
        for t in reversed(range(HORIZON)):
            future = values[t + 1] + LAMBDA * advantages[t + 1]
            advantages[t] = rewards[t] + GAMMA * going[t] * future - values[t]
        columns = states, actions, agent.log_prob(states[:-1], actions), advantages, values
        batch = [column[:HORIZON].flatten(0, 1) for column in columns]
    for _ in range(EPOCHS):
        for rows in torch.randperm(HORIZON * ENVS).split(MINIBATCH):
            state, action, old, advantage, value = (column[rows] for column in batch)
            error = agent.critic(state)[:, 0] - value - advantage
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            ratio = (agent.log_prob(state, action) - old).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            optimiser.zero_grad()
            (error.square().mean() / 2 - gain.mean()).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5, foreach=True)
            optimiser.step()


def train(stack: str, env_id: str, updates: int) -> dict:
    """The seconds of the rollouts and of the whole, the recent return, and the weights' digest."""
    start, rolling, returns = time.perf_counter(), 0.0, deque(maxlen=ENVS)
    vector_env, wrappers = STACKS[stack]
    env_fns = [partial(make_env, env_id, wrappers)] * ENVS
    envs = vector_env(env_fns, autoreset_mode=AutoresetMode.SAME_STEP)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    agent = Agent(envs.single_observation_space.shape[0], envs.single_action_space.shape[0])
    optimiser = torch.optim.Adam(agent.parameters(), 5e-4, fused=True)
    observations = envs.reset(seed=0)[0]
    for _ in range(updates):
        began = time.perf_counter()
        rollout = roll_out(envs, agent, observations, returns)
        rolling += time.perf_counter() - began
        observations = rollout[0][-1].numpy()
        learn(agent, optimiser, rollout)
    envs.close()
    weights = nn.utils.parameters_to_vector(agent.parameters()).detach().numpy()
    return {
        "rollouts": rolling,
        "whole": time.perf_counter() - start,
        "return": np.mean(returns) if returns else np.nan,
        "weights": hashlib.sha256(weights).hexdigest()[:16],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stack", nargs="?", choices=STACKS, default="shmvec")
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--updates", type=int, default=50, help=f"of {HORIZON * ENVS} steps each")
    options = parser.parse_args()
    line = "rollouts {rollouts:.1f} s, whole {whole:.1f} s, return {return:.0f}, weights {weights}"
    print(line.format_map(train(options.stack, options.env, options.updates)))
