"""Zero-copy shared-memory transport for reinforcement learning environments."""

from shmvec import legacy, wrappers
from shmvec.compat.adapting import adapt
from shmvec.engine import Rollout, Rows, Snapshot, Transitions, env_index
from shmvec.errors import (
    EnvError,
    EnvTimeoutError,
    ShmvecError,
    SnapshotError,
    TransportError,
    WorkerDiedError,
)
from shmvec.evaluation import Evaluation, SuiteEvaluation, Trial, evaluate, evaluate_suite
from shmvec.fronts.episodes import EnvState, Timestep
from shmvec.fronts.manager import EnvManager
from shmvec.fronts.pool import AsyncPool
from shmvec.fronts.registration import make_vec
from shmvec.fronts.vector import ShmVectorEnv
from shmvec.spaces.arrays import (
    create_shared_memory,
    read_from_shared_memory,
    write_to_shared_memory,
)
from shmvec.spaces.buffer import SharedBuffer
from shmvec.spaces.layout import register_space
from shmvec.system.doorbell import Doorbell

__all__ = [
    "AsyncPool",
    "Doorbell",
    "EnvError",
    "EnvManager",
    "EnvState",
    "EnvTimeoutError",
    "Evaluation",
    "Rollout",
    "Rows",
    "SharedBuffer",
    "ShmVectorEnv",
    "ShmvecError",
    "Snapshot",
    "SnapshotError",
    "SuiteEvaluation",
    "Timestep",
    "Transitions",
    "TransportError",
    "Trial",
    "WorkerDiedError",
    "adapt",
    "create_shared_memory",
    "env_index",
    "evaluate",
    "evaluate_suite",
    "legacy",
    "make_vec",
    "read_from_shared_memory",
    "register_space",
    "wrappers",
    "write_to_shared_memory",
]
