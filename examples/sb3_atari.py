"""Stable-Baselines3's PPO on Pong: python examples/sb3_atari.py [STEPS]"""

import sys

from stable_baselines3.common.env_util import make_vec_env

from shmvec.integrations.sb3 import PPO, AtariWrapper, ShmVecEnv, VecFrameStack

if __name__ == "__main__":
    envs = make_vec_env(
        "ale_py:PongNoFrameskip-v4",
        n_envs=8,
        seed=0,
        wrapper_class=AtariWrapper,
        vec_env_cls=ShmVecEnv,  # type: ignore[arg-type]
        vec_env_kwargs={"num_workers": "auto", "max_restarts": 3},
    )
    model = PPO(
        "CnnPolicy", VecFrameStack(envs, 4), n_steps=32, n_epochs=2, clip_range=0.1, verbose=1
    )
    model.learn(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
    envs.close()
