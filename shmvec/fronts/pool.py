"""AsyncPool: EnvPool's send and recv, for any Python env."""

import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from shmvec.engine.engine import Engine
from shmvec.engine.options import Settings, Workers, check_count
from shmvec.fronts import conventions
from shmvec.fronts.vector import StepResult


class AsyncPool:
    """Returns whichever `batch_size` envs are ready first. The options are ShmVectorEnv's."""

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env]],
        batch_size: int | None = None,
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        context: Any = None,
        num_workers: Workers = None,
        step_timeout: float | None = None,
        reset_timeout: float | None = None,
        close_timeout: float = 5.0,
        max_restarts: int = 0,
    ) -> None:
        self.autoreset_mode = conventions.autoreset_mode(autoreset_mode)
        settings = Settings(
            num_workers=num_workers,
            context=context,
            step_timeout=step_timeout,
            reset_timeout=reset_timeout,
            close_timeout=close_timeout,
            max_restarts=max_restarts,
        )
        self._engine = engine = Engine(env_fns, settings)
        with engine.closing_on_error():
            self.num_envs = engine.num_envs
            self.batch_size = self.num_envs if batch_size is None else batch_size
            check_count("batch_size", self.batch_size, 1)
            if self.batch_size > self.num_envs:
                raise ValueError(f"batch_size is {batch_size}, but there are {self.num_envs} envs")
            descriptions = engine.start()
            self.single_observation_space = conventions.observation_space(descriptions)
            self.single_action_space = conventions.action_space(descriptions)
            self.observation_space = batch_space(self.single_observation_space, self.batch_size)
            self.action_space = batch_space(self.single_action_space, self.batch_size)
            engine.attach(
                self.single_observation_space, self.single_action_space, self.autoreset_mode
            )

    @property
    def worker_pids(self) -> tuple[int, ...]:
        """For each env, the process that holds it."""
        return self._engine.worker_pids

    def async_reset(
        self, seed: Any = None, options: dict[str, Any] | None = None, env_ids: Any = None
    ) -> None:
        """Starts to reset the idle envs `env_ids`; or all, dropping any results still to come.

        An integer seed gives env i the seed `seed + i`. A sequence has one per env that resets.
        """
        envs = list(range(self.num_envs)) if env_ids is None else _ids(env_ids)
        if len(set(envs)) < len(envs):
            raise ValueError(f"an env is named twice in {envs}")
        seeds = conventions.seeds(seed, envs)
        if env_ids is None:
            self._engine.discard()
        self._engine.send_resets(
            {env: {"seed": seeds[row], "options": options} for row, env in enumerate(envs)}
        )

    def send(self, actions: Any, env_ids: Any) -> None:
        """Starts a step of each of `env_ids`, with its row of the batch `actions`."""
        self._engine.dispatcher.send_steps(actions, _ids(env_ids))

    def recv(self, timeout: float | None = None) -> StepResult:
        """The `batch_size` results that have waited longest. `infos["env_id"]` tells whose."""
        engine = self._engine
        if (coming := engine.dispatcher.outstanding()) < self.batch_size:
            raise RuntimeError(
                f"recv() would wait forever: it needs {self.batch_size} results, and only {coming} "
                "envs have been sent an action or a reset"
            )
        if not engine.wait(self.batch_size, timeout):
            raise multiprocessing.TimeoutError(f"recv() timed out after {timeout} s")
        envs = engine.dispatcher.ready_envs(self.batch_size)
        result = engine.collector.batch(envs)
        result[4]["env_id"] = np.array(envs, np.int32)
        result[4]["_env_id"] = np.ones(len(envs), bool)
        return result

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> "AsyncPool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _ids(env_ids: Any) -> list[int]:
    ids = np.asarray(env_ids)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"env_ids must be a sequence of integers, not {env_ids!r}")
    return ids.tolist()
