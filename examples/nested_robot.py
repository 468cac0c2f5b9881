"""A nested observation space: a robot with a camera, two arms and a spoken order.

shmvec chooses a transport for each leaf. The camera's batch, for one, is a view of shared memory.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import shmvec


class Robot(gymnasium.Env):
    def __init__(self) -> None:
        arm = spaces.Dict(angles=spaces.Box(-np.pi, np.pi, (7,)), holding=spaces.Discrete(2))
        self.observation_space = spaces.Dict(
            camera=spaces.Box(0, 255, (120, 160, 3), np.uint8),
            arms=spaces.Tuple([arm, arm]),
            order=spaces.Text(40, charset="abcdefghijklmnopqrstuvwxyz "),
        )
        self.action_space = spaces.Box(-0.1, 0.1, (2, 7))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.angles = self.np_random.uniform(-1, 1, (2, 7))  # float64 is fine for a float32 leaf
        self.order = f"fetch the {self.np_random.choice(['cup', 'spanner'])}"
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.angles = np.clip(self.angles + action, -3, 3)
        error = np.abs(self.angles).mean()
        return self.observe(), -error, error < 0.01, False, {"error": error}

    def observe(self) -> dict[str, Any]:
        return {
            "camera": np.full((120, 160, 3), 80 * np.abs(self.angles).mean(), np.uint8),
            "arms": [{"angles": angles, "holding": 0} for angles in self.angles],
            "order": self.order,
        }


if __name__ == "__main__":
    envs = shmvec.ShmVectorEnv([Robot] * 4, num_workers="auto")
    observations, _ = envs.reset(seed=0)
    for _ in range(5):
        angles = np.stack([arm["angles"] for arm in observations["arms"]], axis=1)
        observations, rewards, _, _, infos = envs.step(np.clip(-angles, -0.1, 0.1))
    envs.close()
    print(
        "camera",
        observations["camera"].shape,
        "is a view:",
        not observations["camera"].flags.owndata,
    )
    print("orders", observations["order"])
    print("errors", infos["error"].round(2))
