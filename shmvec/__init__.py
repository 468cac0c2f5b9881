"""Zero-copy shared-memory transport for reinforcement learning environments."""

from shmvec import legacy
from shmvec.errors import EnvError, EnvTimeoutError, ShmvecError, TransportError, WorkerDiedError
from shmvec.manager.episodes import EnvState, Timestep
from shmvec.manager.manager import EnvManager
from shmvec.memory.arrays import (
    create_shared_memory,
    read_from_shared_memory,
    write_to_shared_memory,
)
from shmvec.memory.buffer import SharedBuffer
from shmvec.memory.doorbell import Doorbell
from shmvec.memory.layout import register_space
from shmvec.pool import AsyncPool
from shmvec.registration import make_vec
from shmvec.vector import ShmVectorEnv

__all__ = [
    "AsyncPool",
    "Doorbell",
    "EnvError",
    "EnvManager",
    "EnvState",
    "EnvTimeoutError",
    "SharedBuffer",
    "ShmVectorEnv",
    "ShmvecError",
    "Timestep",
    "TransportError",
    "WorkerDiedError",
    "create_shared_memory",
    "legacy",
    "make_vec",
    "read_from_shared_memory",
    "register_space",
    "write_to_shared_memory",
]
