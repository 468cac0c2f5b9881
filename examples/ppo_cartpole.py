"""PPO in one file. It stops once CartPole is solved: a mean return of 475 over 100 episodes."""

from collections import deque

import numpy as np
import torch
from torch import nn

import shmvec

ENVS, HORIZON, EPOCHS, MINIBATCH = 16, 128, 8, 256
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2


def network(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def main() -> None:
    envs = shmvec.make_vec("CartPole-v1", ENVS, vector_kwargs={"autoreset_mode": "SameStep"})
    torch.set_num_threads(1)
    torch.manual_seed(0)
    actor, critic = network(2), network(1)
    optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)
    observations = torch.from_numpy(envs.reset(seed=0)[0])
    running, returns = np.zeros(ENVS), deque([0.0] * 100, maxlen=100)

    for update in range(1, 301):
        rollout = []
        with torch.no_grad():
            for _ in range(HORIZON):
                policy = torch.distributions.Categorical(logits=actor(observations))
                actions = policy.sample()
                after, rewards, terminated, truncated, infos = envs.step(actions.numpy())
                done = terminated | truncated
                running += rewards
                returns.extend(running[done])
                running[done] = 0
                rewards = torch.from_numpy(rewards).float() / 20
                for env in np.flatnonzero(truncated & ~terminated):  # a time limit is no failure
                    rewards[env] += GAMMA * critic(torch.from_numpy(infos["final_obs"][env]))[0]
                going = torch.from_numpy(~done)
                # Keeping a batch is safe: nothing that step() returns is ever overwritten.
                rollout.append((observations, actions, policy.log_prob(actions), rewards, going))
                observations = torch.from_numpy(after)

            states, actions, log_probs, rewards, going = map(
                torch.stack, zip(*rollout, strict=True)
            )
            values = critic(torch.cat([states, observations[None]]))[..., 0]
            advantages = torch.zeros(HORIZON + 1, ENVS)
            for t in reversed(range(HORIZON)):
                future = values[t + 1] + LAMBDA * advantages[t + 1]
                advantages[t] = rewards[t] + GAMMA * going[t] * future - values[t]
            targets = (values + advantages)[:-1]

        if np.mean(returns) >= 475:
            print(f"solved in {update * HORIZON * ENVS} steps")
            break
        batch = [x.flatten(0, 1) for x in (states, actions, log_probs, advantages[:-1], targets)]
        for _ in range(EPOCHS):
            for rows in torch.randperm(HORIZON * ENVS).split(MINIBATCH):
                state, action, old, advantage, target = (x[rows] for x in batch)
                advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
                policy = torch.distributions.Categorical(logits=actor(state))
                ratio = (policy.log_prob(action) - old).exp()
                gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
                loss = (critic(state)[:, 0] - target).square().mean() - gain.mean()
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
    envs.close()


if __name__ == "__main__":
    main()
