"""The caller's side, under every front: commands, timeouts and recovery.

These names are all that a front may use.
"""

from shmvec.engine.commands import Call, Reset
from shmvec.engine.engine import Batch, Engine
from shmvec.engine.options import (
    NumWorkers,
    Options,
    Shape,
    check_count,
    check_seconds,
    checked_seed,
    checked_shape,
)
from shmvec.engine.policies import RetryLimit
from shmvec.native.control_block import Op
from shmvec.native.replies import Reply
from shmvec.processes.starting import WithoutMain
from shmvec.worker.calls import Description
from shmvec.worker.hosted_env import refuse_agents

__all__ = [
    "Batch",
    "Call",
    "Description",
    "Engine",
    "NumWorkers",
    "Op",
    "Options",
    "Reply",
    "Reset",
    "RetryLimit",
    "Shape",
    "WithoutMain",
    "check_count",
    "check_seconds",
    "checked_seed",
    "checked_shape",
    "refuse_agents",
]
