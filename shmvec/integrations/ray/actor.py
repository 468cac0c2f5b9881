"""One Ray actor: a local vector env and a policy. A call to it yields a whole fragment."""

import copy
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import ray
from gymnasium.vector import AutoresetMode

from shmvec.engine import WithoutMain
from shmvec.fronts import conventions
from shmvec.fronts.lockstep import lost_rows
from shmvec.fronts.vector import ShmVectorEnv
from shmvec.spaces.tree import SpaceTree

# A Ray worker is full of threads and sockets, which a plain fork would inherit. Nor do its envs
# need the main module, since Ray has brought them here without it.
CONTEXT = WithoutMain()


@dataclass
class Fragment:
    """Arrays are time by env. Ended envs reset at once, so every entry is a real transition.

    The exception needs `max_restarts`. Where `restarted` is set, the env failed and took no step:
    the entry only truncates its episode, with reward 0. Leave those entries out of training.
    """

    actor: int
    policy_version: int
    steps: int
    observations: Any  # what each action was chosen on; None when recording, like the next two
    last_observations: Any  # what follows the last row
    final_observations: dict[tuple[int, int], Any] | None  # by (time, env), where an episode ended
    actions: Any
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    restarted: np.ndarray


@dataclass
class Plan:
    env_fn: Callable[[], gymnasium.Env]
    policy_fn: Callable[[], Callable[[Any], Any]] | None
    envs: int
    cpus: int
    seed: int | None
    vector_kwargs: dict[str, Any]
    record_to: Path | None
    record_options: dict[str, Any]


class Actor:
    def __init__(self, index: int, plan: Plan) -> None:
        self._index = index
        self._plan = plan
        self._version = 0
        self._envs: Any = None

    def start(self) -> None:
        """Not in the constructor, where Ray would turn an env's exception into a dead actor."""
        if self._envs is not None:
            return
        plan = self._plan
        options: dict[str, Any] = {"context": CONTEXT, **plan.vector_kwargs}
        options["autoreset_mode"] = AutoresetMode.SAME_STEP
        if str(options.get("num_workers")).lower() == "auto":  # the node's other CPUs are not ours
            options["num_workers"] = plan.cpus - bool(options.get("caller_steps"))
        self._envs = ShmVectorEnv([plan.env_fn] * plan.envs, **options)
        if plan.record_to is not None:
            from shmvec.recording.recorder import LimitedRecorder

            self._envs = LimitedRecorder(self._envs, plan.record_to, **plan.record_options)
        if plan.seed is None or ray.get_runtime_context().was_current_actor_reconstructed:
            seed = secrets.randbits(30)  # the old seeds would repeat the old fragments
        else:
            seed = plan.seed + self._index * plan.envs
        self._envs.action_space.seed(seed)
        self._policy = plan.policy_fn() if plan.policy_fn else self._random_policy
        self._observations, _ = self._envs.reset(seed=seed)

    def _random_policy(self, observations: Any) -> Any:
        return self._envs.action_space.sample()

    def sample(self, steps: int, version: int, weights: list[Any]) -> Fragment:
        """`weights` holds a reference, in a list so that Ray does not fetch it for every call."""
        self.start()
        if version != self._version:
            load = getattr(self._policy, "set_weights", None)
            if (load := load or getattr(self._policy, "load_state_dict", None)) is None:
                raise TypeError("to take weights, the policy needs set_weights or load_state_dict")
            load(copy.deepcopy(ray.get(weights[0])))  # Ray's arrays are read-only
            self._version = version
        envs, recording = self._envs, self._plan.record_to is not None
        length = -(-steps // envs.num_envs)
        if recording:
            envs.steps_left = steps
        seen = _Rollout(envs.single_observation_space, length)
        taken = _Rollout(envs.single_action_space, length)
        outcomes, finals, restarted = [], {}, np.zeros((length, envs.num_envs), bool)
        context = ray.get_runtime_context()
        for time in range(length):
            if context.is_canceled():  # close() is waiting, and has little time to save a recording
                raise ray.exceptions.TaskCancelledError
            if not recording:
                seen.add(self._observations)
            actions = conventions.policy_actions(self._policy(self._observations))
            self._observations, *outcome, infos = envs.step(actions)
            taken.add(actions)
            outcomes.append(outcome)
            restarted[time, lost_rows(envs)] = True
            if "final_obs" in infos and not recording:
                for env in np.flatnonzero(infos["_final_obs"]).tolist():
                    finals[time, env] = infos["final_obs"][env]
        columns = taken.stacked(), *map(np.stack, zip(*outcomes, strict=True)), restarted
        if recording:
            envs.flush()  # a fragment that the driver has seen is on disk
            return Fragment(self._index, version, steps, None, None, None, *columns)
        size = length * envs.num_envs
        return Fragment(
            self._index, version, size, seen.stacked(), self._observations, finals, *columns
        )

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()


class _Rollout:
    """Stacks batches over time, copying each as it comes so that it holds no slot."""

    def __init__(self, space: Any, length: int) -> None:
        self._tree = SpaceTree(space, "batch")
        self._length = length
        self._time = 0
        self._rows: list[Any] = [None] * len(self._tree.leaves)

    def add(self, batch: Any) -> None:
        for i, (leaf, row) in enumerate(
            zip(self._tree.leaves, self._tree.flatten(batch), strict=True)
        ):
            # Text, Sequence and the like have no shape, and one object for each env.
            row = np.fromiter(row, object) if leaf.space.shape is None else np.asarray(row)
            if self._rows[i] is None:
                self._rows[i] = np.empty((self._length, *row.shape), row.dtype)
            elif row.dtype != self._rows[i].dtype:
                self._rows[i] = self._rows[i].astype(np.result_type(self._rows[i], row), copy=False)
            self._rows[i][self._time] = row
        self._time += 1

    def stacked(self) -> Any:
        return self._tree.nest(self._rows)
