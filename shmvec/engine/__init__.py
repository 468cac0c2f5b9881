"""The engine, which runs in the caller under every front: commands, timeouts and recovery.

A front may use the names that are imported here, and nothing else of this package.
"""

from shmvec.engine.commands import REPEAT, REPEAT_WITH_INFO, Call, Make, Open, Reset, Step
from shmvec.engine.engine import Batch, Engine
from shmvec.engine.options import (
    NumWorkers,
    Options,
    ResetAhead,
    Shape,
    check_count,
    check_seconds,
    checked_seed,
    checked_shape,
)
from shmvec.engine.recovery import Retries
from shmvec.engine.rolling import Progress, RolloutRequest
from shmvec.engine.rollouts import Rollout, Transitions, final_observation
from shmvec.engine.setup import Setup, Vacancies
from shmvec.engine.snapshots import Snapshot
from shmvec.engine.spares import may_run_twice
from shmvec.native.control_block import Op, OutcomeKind
from shmvec.native.pacer import Pacer
from shmvec.native.records import chosen_rows
from shmvec.native.replies import Outcome, Restart
from shmvec.native.rows import Rows
from shmvec.native.schedule import Schedule
from shmvec.native.worker_loop import as_reward
from shmvec.processes.starting import WithoutMain, check_workers_can_render
from shmvec.worker.batched import BatchedEnv, Batching
from shmvec.worker.calls import Description
from shmvec.worker.generators import global_states, restore_globals, seed_globals
from shmvec.worker.hosted_env import check_is_env
from shmvec.worker.index import env_index, is_alone, running_as
from shmvec.worker.pickling import sendable
