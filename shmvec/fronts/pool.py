"""AsyncPool: EnvPool's send and recv, for any Python env."""

import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from shmvec.engine import Batch, Engine, NumWorkers, Options, Reset, Shape, check_count
from shmvec.fronts import conventions


class AsyncPool:
    """Returns whichever `batch_size` envs are ready first, by default all of them.

    Start with `async_reset`, then take turns at `recv` and `send`. `observation_space` and
    `action_space` are batches of `batch_size`. The other arguments and the errors are
    ShmVectorEnv's, but an env that fails costs the others no result, and is idle again.
    After an error or Ctrl-C, `async_reset()` starts all anew.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env]],
        batch_size: int | None = None,
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        context: Any = Options.context,
        num_workers: NumWorkers = Options.num_workers,
        step_timeout: float | None = Options.step_timeout,
        reset_timeout: float | None = Options.reset_timeout,
        close_timeout: float = Options.close_timeout,
        max_restarts: int = Options.max_restarts,
        reward_shape: Shape = Options.reward_shape,
    ) -> None:
        self.autoreset_mode = conventions.autoreset_mode(autoreset_mode)
        env_fns = list(env_fns)
        self.num_envs = len(env_fns)
        self.batch_size = self.num_envs if batch_size is None else batch_size
        if batch_size is not None:
            check_count("batch_size", batch_size, 1)
        if self.batch_size > self.num_envs:
            raise ValueError(f"batch_size is {batch_size}, but there are {self.num_envs} envs")
        self._engine = engine = Engine(env_fns, Options.among(locals()))
        with engine.open() as descriptions:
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
        `options` go to each of them. The results come from `recv`.
        """
        envs = list(range(self.num_envs)) if env_ids is None else _ids(env_ids)
        if len(set(envs)) < len(envs):
            raise ValueError(f"an env is named twice in {envs}")
        seeds = conventions.seeds(seed, envs)
        if env_ids is None:
            self._engine.cancel()
        keywords = {"options": options}
        self._engine.reset({env: Reset(seeds[row], keywords) for row, env in enumerate(envs)})

    def send(self, actions: Any, env_ids: Any) -> None:
        """Starts a step of each of `env_ids`, with its row of the batch `actions`.

        A busy, unknown or repeated id is a ValueError, and nothing is sent.
        """
        self._engine.step(actions, _ids(env_ids))

    def recv(self, timeout: float | None = None) -> Batch:
        """The `batch_size` results that have waited longest. `infos["env_id"]` tells whose.

        They are observations, rewards, terminations, truncations and infos. Raises RuntimeError if
        fewer envs have work, and multiprocessing.TimeoutError after `timeout` seconds.
        """
        engine = self._engine
        if (coming := engine.outstanding) < self.batch_size:
            raise RuntimeError(
                f"recv() would wait forever: it needs {self.batch_size} results, and only {coming} "
                "envs have been sent an action or a reset"
            )
        if not engine.wait(self.batch_size, timeout):
            raise multiprocessing.TimeoutError(f"recv() timed out after {timeout} s")
        envs = engine.ready_envs(self.batch_size)
        result = engine.take(envs)
        result[4]["env_id"] = np.array(envs, np.int32)
        result[4]["_env_id"] = np.ones(len(envs), bool)
        return result

    def close(self) -> None:
        """Closes the envs and ends the workers. Results that are still to come are dropped."""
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
