"""Zero-copy shared-memory transport for reinforcement learning environments."""

from shmvec import legacy
from shmvec.errors import EnvError, EnvTimeoutError, ShmvecError, TransportError, WorkerDiedError
from shmvec.memory.arrays import (
    create_shared_memory,
    read_from_shared_memory,
    write_to_shared_memory,
)
from shmvec.memory.buffer import SharedBuffer
from shmvec.memory.layout import register_space
from shmvec.registration import make_vec
from shmvec.vector import ShmVectorEnv

__all__ = [
    "EnvError",
    "EnvTimeoutError",
    "SharedBuffer",
    "ShmVectorEnv",
    "ShmvecError",
    "TransportError",
    "WorkerDiedError",
    "create_shared_memory",
    "legacy",
    "make_vec",
    "read_from_shared_memory",
    "register_space",
    "write_to_shared_memory",
]
