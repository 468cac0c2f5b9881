"""One PPO policy for all agents of simple_spread: python examples/sb3_agents.py [STEPS]"""

import sys
from contextlib import closing

import torch
from mpe2 import simple_spread_v4
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from shmvec.integrations.sb3 import AgentVecEnv


def train(steps: int) -> tuple[float, float]:
    """Returns an agent's mean return before and after training, on the same starting positions."""
    torch.set_num_threads(1)
    rows = AgentVecEnv([simple_spread_v4.parallel_env] * 16, num_workers="auto")
    with closing(VecNormalize(VecMonitor(rows), gamma=0.9)) as envs:
        model = PPO(
            "MlpPolicy", envs, 1e-3, n_steps=50, batch_size=400, n_epochs=5, gamma=0.9, seed=0
        )

        def mean_return() -> float:
            envs.seed(1000)
            return float(evaluate_policy(model, envs, 4 * envs.num_envs, deterministic=False)[0])

        before = mean_return()
        model.learn(steps)
        return before, mean_return()


if __name__ == "__main__":
    before, after = train(int(sys.argv[1]) if len(sys.argv) > 1 else 300_000)
    print(f"mean return: {before:.1f} before, {after:.1f} after")
