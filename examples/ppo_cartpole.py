"""PPO in one file. It stops once CartPole is solved: a mean return of 475 over 100 episodes."""

from collections import deque

import numpy as np
import torch
from gymnasium.wrappers import RecordEpisodeStatistics
from torch import from_numpy, nn

import shmvec

ENVS, MOST_STEPS, TOTAL, EPOCHS, MINIBATCH = 16, 256, 2048, 8, 256
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2


def network(outputs: int) -> nn.Module:
    layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


def main(envs: shmvec.ShmVectorEnv) -> None:
    actor, critic, returns = network(2), network(1), deque([0.0] * 100, maxlen=100)
    optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)

    def act(observations: np.ndarray, rows: shmvec.Rows) -> torch.Tensor:
        policy = torch.distributions.Categorical(logits=actor(from_numpy(observations)))
        rows.keep(log_prob=policy.log_prob(actions := policy.sample()))
        return actions

    envs.reset(seed=0)
    for update in range(1, 301):
        with torch.no_grad():
            rollout = envs.rollout(act, MOST_STEPS, total_steps=TOTAL)
            values = critic(from_numpy(rollout.observations))[..., 0].numpy()
        if "episode" in rollout.infos:
            returns.extend(rollout.infos["episode"]["r"][rollout.infos["_episode"]])
        if np.mean(returns) >= 475:
            return print(f"solved in {update * TOTAL} steps")
        # An entry that is not valid gets no advantage, and so passes none on to the one before it.
        advantages = np.zeros_like(values)
        for t in reversed(range(MOST_STEPS)):
            future = ~rollout.terminations[t] * (values[t + 1] + LAMBDA * advantages[t + 1])
            advantages[t] = rollout.valid[t] * (
                rollout.rewards[t] / 20 + GAMMA * future - values[t]
            )

        columns = (
            rollout.observations,
            rollout.actions,
            rollout.extras["log_prob"],
            advantages,
            values,
        )
        batch = [from_numpy(each[:MOST_STEPS][rollout.valid]) for each in columns]
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(batch[0])).tensor_split(TOTAL // MINIBATCH):
                state, action, old, advantage, value = (each[rows] for each in batch)
                error = critic(state)[:, 0] - value - advantage
                advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
                policy = torch.distributions.Categorical(logits=actor(state))
                ratio = (policy.log_prob(action) - old).exp()
                gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
                optimiser.zero_grad()
                (error.square().mean() - gain.mean()).backward()
                optimiser.step()


if __name__ == "__main__":
    with shmvec.make_vec("CartPole-v1", ENVS, wrappers=[RecordEpisodeStatistics]) as envs:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        main(envs)
