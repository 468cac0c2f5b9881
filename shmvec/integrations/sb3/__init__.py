"""Stable-Baselines3's vector envs, wrappers and on-policy algorithms."""

from shmvec.errors import needs_extra

with needs_extra("sb3"):
    from shmvec.integrations.sb3.agents import AgentVecEnv
    from shmvec.integrations.sb3.algorithms import A2C, PPO, RolloutMixin
    from shmvec.integrations.sb3.atari import AtariWrapper
    from shmvec.integrations.sb3.frame_stack import VecFrameStack
    from shmvec.integrations.sb3.vec_env import ShmVecEnv

__all__ = [
    "A2C",
    "PPO",
    "AgentVecEnv",
    "AtariWrapper",
    "RolloutMixin",
    "ShmVecEnv",
    "VecFrameStack",
]
