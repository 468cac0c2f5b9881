"""PPO for continuous control, on shmvec's rollouts or on Gymnasium alone.

python examples/ppo_continuous.py [shmvec|sync|async] [--env HalfCheetah-v5] [--updates 50]

With --whole-batches all three end with equal weights. Without it shmvec's batches vary in size, and
torch then rounds differently in the last bit.
"""

import argparse
import hashlib
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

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


class Stepped:
    """Gives a Gymnasium vector env as much of shmvec's `rollout` as this example uses."""

    def __init__(self, envs: VectorEnv, first: np.ndarray) -> None:
        self.envs, self.last = envs, first

    def rollout(self, policy: Callable, steps: int, batch_size: int | None) -> shmvec.Rollout:
        states, results, finals, returns = [self.last], [], {}, np.zeros((steps, ENVS))
        for t in range(steps):
            rows = SimpleNamespace(steps=t, env_ids=slice(None))
            actions = policy(self.last, rows).numpy()
            self.last, *outcome, infos = self.envs.step(actions)
            for env in np.flatnonzero(outcome[1] | outcome[2]):
                finals[t, env] = infos["final_obs"][env]
                returns[t, env] = infos["final_info"]["episode"]["r"][env]
            states.append(self.last)
            results.append((actions, *outcome))
        infos = {"final_obs": finals, "final_info": {"episode": {"r": returns}}}
        columns = map(np.stack, zip(*results, strict=True))
        return shmvec.Rollout(np.stack(states), *columns, infos, np.zeros_like(returns, bool))


@torch.no_grad()
def roll_out(envs: Any, agent: Agent, returns: deque, batch_size: int | None) -> list[torch.Tensor]:
    """Collects a rollout. Returns its states, actions, rewards, and whether each episode goes on.

    The states include the one after the last step.
    """
    # The noise is drawn beforehand, so it does not depend on the order in which envs get ready.
    noise = (torch.randn(HORIZON, ENVS, len(agent.log_std)) * agent.log_std.exp()).numpy()

    def act(observations: np.ndarray, rows: shmvec.Rows) -> torch.Tensor:
        mean = agent.mean(torch.from_numpy(observations))
        return mean + torch.from_numpy(noise[rows.steps, rows.env_ids])

    rollout = envs.rollout(act, HORIZON, batch_size=batch_size)
    rewards, done = rollout.rewards, rollout.terminations | rollout.truncations
    if done.any():
        returns.extend(rollout.infos["final_info"]["episode"]["r"][done])
    for t, env in np.argwhere(rollout.truncations & ~rollout.terminations):
        final = torch.from_numpy(rollout.infos["final_obs"][t, env])
        rewards[t, env] += GAMMA * agent.critic(final).item()  # a time limit is no failure
    columns = rollout.observations, rollout.actions, rewards, ~done
    return [torch.from_numpy(each).float() for each in columns]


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


def train(stack: str, env_id: str, updates: int, whole_batches: bool = False) -> dict:
    """Trains an agent, and returns the figures to print.

    They are the seconds spent in rollouts and in all, the mean return of the latest episodes, and a
    digest of the weights.
    """
    start, rolling, returns = time.perf_counter(), 0.0, deque(maxlen=ENVS)
    vector_env, wrappers = STACKS[stack]
    env_fns = [partial(make_env, env_id, wrappers)] * ENVS
    envs = vector_env(env_fns, autoreset_mode=AutoresetMode.SAME_STEP)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    agent = Agent(envs.single_observation_space.shape[0], envs.single_action_space.shape[0])
    optimiser = torch.optim.Adam(agent.parameters(), 5e-4, fused=True)
    first = envs.reset(seed=0)[0]
    source = envs if stack == "shmvec" else Stepped(envs, first)
    for _ in range(updates):
        began = time.perf_counter()
        rollout = roll_out(source, agent, returns, ENVS if whole_batches else None)
        rolling += time.perf_counter() - began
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
    parser.add_argument("--whole-batches", action="store_true", help="waits for all envs each time")
    options = parser.parse_args()
    line = "rollouts {rollouts:.1f} s, whole {whole:.1f} s, return {return:.0f}, weights {weights}"
    result = train(options.stack, options.env, options.updates, options.whole_batches)
    print(line.format_map(result))
