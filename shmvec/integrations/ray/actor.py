"""One Ray actor: a local vector env and a policy. A call to it yields a whole fragment."""

import copy
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import ray
from gymnasium.vector import AutoresetMode

from shmvec.compat.foreign import single_agent
from shmvec.engine import WithoutMain
from shmvec.fronts.conventions import with_rows
from shmvec.fronts.vector import ShmVectorEnv
from shmvec.spaces.tree import SpaceTree

# A Ray worker is full of threads and sockets, which a plain fork would inherit. Nor do its envs
# need the main module, since Ray has brought them here without it.
CONTEXT = WithoutMain()


@dataclass
class Fragment:
    """One actor's rollout. Its arrays are indexed by step and then by env.

    Ended envs reset in the same step, so every entry is a transition unless it is `restarted`.
    `actions`, `rewards`, `terminations`, `truncations` and `restarted` are as in `Rollout`. With
    `record_to`, the three fields of observations are None.

    Attributes:
        actor: The number of the actor.
        policy_version: The version of the weights that the policy had.
        steps: The number of env steps.
        observations: What each action was chosen on.
        last_observations: The observations that follow the last step.
        final_observations: `{(step, env): observation}` where an episode has ended.
    """

    actor: int
    policy_version: int
    steps: int
    observations: Any
    last_observations: Any
    final_observations: dict[tuple[int, int], Any] | None
    actions: Any
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    restarted: np.ndarray


@dataclass
class ActorSettings:
    env_fn: Callable[[], gymnasium.Env]
    policy_fn: Callable[[], Callable[..., Any]] | None
    envs: int
    cpus: int
    seed: int | None
    vector_kwargs: dict[str, Any]
    record_to: Path | None
    record_options: dict[str, Any]


def _single(env_fn: Any) -> Any:
    """Refuses a batched env, since the driver counts one row for each factory."""
    return single_agent(env_fn())


class Actor:
    def __init__(self, index: int, settings: ActorSettings) -> None:
        self._index = index
        self._settings = settings
        self._version = 0
        self._envs: Any = None

    def start(self) -> None:
        """Builds the envs. An env's exception in the constructor would kill the actor."""
        if self._envs is not None:
            return
        settings = self._settings
        options: dict[str, Any] = {"context": CONTEXT, **settings.vector_kwargs}
        options["autoreset_mode"] = AutoresetMode.SAME_STEP
        if str(options.get("num_workers")).lower() == "auto":  # the node's other CPUs are not ours
            options["num_workers"] = settings.cpus - bool(options.get("caller_steps"))
        self._envs = ShmVectorEnv([partial(_single, settings.env_fn)] * settings.envs, **options)
        if settings.record_to is not None:
            from shmvec.recording.recorder import LimitedRecorder

            self._envs = LimitedRecorder(self._envs, settings.record_to, **settings.record_options)
        if settings.seed is None or ray.get_runtime_context().was_current_actor_reconstructed:
            seed = secrets.randbits(30)  # the old seeds would repeat the old fragments
        else:
            seed = settings.seed + self._index * settings.envs
        self._envs.action_space.seed(seed)
        self._policy = settings.policy_fn() if settings.policy_fn else self._random_policy
        self._ask = with_rows(self._policy)
        self._envs.reset(seed=seed)

    def _random_policy(self, observations: Any) -> Any:
        return self._envs.action_space.sample()

    def sample(self, steps: int, version: int, weights: list[Any]) -> Fragment:
        """Collects one fragment.

        `weights` holds an object reference. It is in a list so that Ray does not fetch it each
        time.
        """
        self.start()
        if version != self._version:
            load = getattr(self._policy, "set_weights", None)
            if (load := load or getattr(self._policy, "load_state_dict", None)) is None:
                raise TypeError("to take weights, the policy needs set_weights or load_state_dict")
            load(copy.deepcopy(ray.get(weights[0])))  # Ray's arrays are read-only
            self._version = version
        envs, recording = self._envs, self._settings.record_to is not None
        length = -(-steps // envs.num_envs)
        if recording:
            envs.steps_left = steps
        context = ray.get_runtime_context()

        def policy(observations: Any, rows: Any) -> Any:
            if context.is_canceled():  # close() is waiting, and has little time to save a recording
                raise ray.exceptions.TaskCancelledError
            return self._ask(observations, rows)

        done = envs.rollout(policy, length, batch_size=envs.num_envs)
        columns = done.actions, done.rewards, done.terminations, done.truncations, done.restarted
        if recording:
            envs.flush()  # a fragment that the driver has seen is on disk
            return Fragment(self._index, version, steps, None, None, None, *columns)
        tree = SpaceTree(envs.single_observation_space, "observation")
        seen = tree.nest([leaf[:-1] for leaf in tree.flatten(done.observations)])
        ends = np.argwhere(done.infos.get("_final_obs", [])).tolist()
        finals = {(time, env): done.infos["final_obs"][time, env] for time, env in ends}
        size = length * envs.num_envs
        return Fragment(self._index, version, size, seen, envs.observations, finals, *columns)

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()
