"""Stable-Baselines3's vector envs and wrappers."""

from shmvec.integrations.sb3.vec_env import ShmVecEnv

__all__ = ["ShmVecEnv"]
