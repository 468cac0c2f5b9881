"""Stable-Baselines3's vector envs and wrappers."""

from shmvec.errors import needs_extra

with needs_extra("sb3"):
    from shmvec.integrations.sb3.agents import AgentVecEnv
    from shmvec.integrations.sb3.frame_stack import VecFrameStack
    from shmvec.integrations.sb3.vec_env import ShmVecEnv

__all__ = ["AgentVecEnv", "ShmVecEnv", "VecFrameStack"]
