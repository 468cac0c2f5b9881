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
    envs.reset(seed=0)
    running, returns = np.zeros(ENVS), deque([0.0] * 100, maxlen=100)
    log_probs = torch.zeros(HORIZON, ENVS)

    def act(observations: np.ndarray, rows: shmvec.Rows) -> torch.Tensor:
        """Chooses actions for the envs that are ready. `rows` says which step each env is at."""
        policy = torch.distributions.Categorical(logits=actor(torch.from_numpy(observations)))
        actions = policy.sample()
        log_probs[rows.steps, rows.env_ids] = policy.log_prob(actions)
        return actions

    for update in range(1, 301):
        with torch.no_grad():
            rollout = envs.rollout(act, HORIZON)
            done = rollout.terminations | rollout.truncations
            for t in range(HORIZON):
                running += rollout.rewards[t]
                returns.extend(running[done[t]])
                running[done[t]] = 0
            states, actions = map(torch.from_numpy, (rollout.observations, rollout.actions))
            rewards, going = torch.from_numpy(rollout.rewards).float() / 20, torch.from_numpy(~done)
            for t, env in np.argwhere(rollout.truncations & ~rollout.terminations):
                final = torch.from_numpy(rollout.infos["final_obs"][t, env])
                rewards[t, env] += GAMMA * critic(final)[0]  # a time limit is no failure
            values = critic(states)[..., 0]
            advantages = torch.zeros(HORIZON + 1, ENVS)
            for t in reversed(range(HORIZON)):
                future = values[t + 1] + LAMBDA * advantages[t + 1]
                advantages[t] = rewards[t] + GAMMA * going[t] * future - values[t]
            targets = (values + advantages)[:-1]

        if np.mean(returns) >= 475:
            print(f"solved in {update * HORIZON * ENVS} steps")
            break
        columns = states[:-1], actions, log_probs, advantages[:-1], targets
        batch = [x.flatten(0, 1) for x in columns]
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
