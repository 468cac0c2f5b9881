"""Vector envs of PettingZoo's ParallelEnvs."""

from shmvec.integrations.pettingzoo.by_agent import ParallelVectorEnv
from shmvec.integrations.pettingzoo.by_row import AgentVectorEnv

__all__ = ["AgentVectorEnv", "ParallelVectorEnv"]
