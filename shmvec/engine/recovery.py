"""The one mechanism that carries out a policy's verdict on a failure."""

import logging

import numpy as np

from shmvec.engine.commands import Command
from shmvec.engine.policies import GIVE_UP, FailureCounts, Policy
from shmvec.engine.supervisor import Failure, Supervisor
from shmvec.engine.workers import Workers, list_envs
from shmvec.native.control_block import Op
from shmvec.native.worker_loop import Autoreset
from shmvec.worker.calls import Attach, RestartPlan
from shmvec.worker.hosted_env import LostEpisode, Recipe

logger = logging.getLogger("shmvec")

# The failed step is never replayed. This one only has the lost episode reported.
_END_EPISODE = Command(Op.STEP, None, "nothing")


class Recovery:
    def __init__(self, workers: Workers, supervisor: Supervisor, policy: Policy) -> None:
        self.attach: Attach | None = None  # until then, nothing is recovered from
        self.first_seeds: dict[int, int] = {}
        self._workers = workers
        self._table = workers.table
        self._supervisor = supervisor
        self._policy = policy
        self._rebuilds = FailureCounts()

    def settle(self, failure: Failure) -> None:
        """Raises the failure's error unless every env and every command goes on."""
        policy, table = self._policy, self._table
        resumed, rebuild = policy.judge(failure) if self.attach else GIVE_UP
        lost = {env: status.op for env, status in failure.statuses.items() if status.op is not None}
        cause = f"{type(failure.error).__name__}: {failure.error}"
        plans = {
            env: self._plan(env, failure, cause, rebuild)
            for env in (failure.statuses if rebuild else resumed)
        }
        again = {
            env: _END_EPISODE if op == Op.STEP else table.command_of(env)
            for env, op in lost.items()
            if env in resumed and not (op == Op.CALL and policy.patient)
        }
        dropped = [env for env in lost if env not in again]
        given_up = set(failure.statuses).difference(resumed)
        died = failure.dead_worker is not None
        broken = [env for env in given_up if died or lost[env] != Op.CALL]
        table.recover(plans, again, policy.delay, dropped, broken)
        if (worker := failure.dead_worker) is not None:
            if rebuild:
                self._workers.group_of(worker).restart(worker)
            else:
                self._supervisor.abandon(worker)
        if given_up or dropped:
            raise failure.error
        logger.warning("restarting %s after %s", list_envs(resumed), cause)

    def _plan(self, env: int, failure: Failure, cause: str, rebuild: bool) -> RestartPlan:
        assert self.attach is not None
        recipe = seed = None
        if rebuild:
            replays = [call.pickled for call in self._table.replays.get(env, {}).values()]
            recipe = Recipe(self._workers.factory_of(env), replays, again=True)
            seed = self._next_seed(env, failure)
        observation = next(iter(self._table.last_good(env)), None)
        lost = LostEpisode(cause, observation, seed, self.attach.autoreset == Autoreset.SAME_STEP)
        return RestartPlan(lost, recipe, not self._policy.patient, self.attach)

    def _next_seed(self, env: int, failure: Failure) -> int | None:
        occasion = self._table.resets_of(env) if self._policy.patient else failure.key
        rebuilds = self._rebuilds.add(env, occasion)
        if env not in self.first_seeds:
            return None
        sequence = np.random.SeedSequence(self.first_seeds[env], spawn_key=[rebuilds])
        return int(sequence.generate_state(1)[0] >> 1)  # some simulators want an int32
