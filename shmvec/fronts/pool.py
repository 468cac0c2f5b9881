"""AsyncPool: EnvPool's send and recv, for any Python env."""

import multiprocessing
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from shmvec.compat.building import Builder
from shmvec.engine import (
    Batch,
    Description,
    Engine,
    NumWorkers,
    Options,
    Setup,
    Shape,
    check_count,
    chosen_rows,
)
from shmvec.fronts import conventions
from shmvec.fronts.front import Front


class AsyncPool(Front):
    """Steps envs in the background, and returns whichever are ready first, as EnvPool does.

    Start with `async_reset`, then alternate `recv` and `send`. The pool also takes `ShmVectorEnv`'s
    `autoreset_mode`, `context`, `num_workers`, timeouts, `max_restarts` and `reward_shape`. It has
    `apply`, `stats` and `worker_pids`, and no `set_attr`.

    Args:
        env_fns: For each env, a function that makes it.
        batch_size: How many results `recv` returns; by default, one for every env.
            `observation_space` and `action_space` are batches of this size, and the `single_` ones
            are one env's.
        merge_infos: If False, the infos are a list with each env's own dict of its step or reset,
            plus its "env_id".

    If an env raises, `recv` raises, and the error's `env_id` names the env. The other envs' results
    stay. Start that env anew with `async_reset(env_ids=[error.env_id])`, since a `send` would go on
    with its broken episode. After Ctrl-C, `async_reset()` starts all envs anew.

    If a worker dies, the results that it has finished are still returned. With no restart left,
    `recv` then raises once for each of its envs that was at work, and again whenever one of them is
    sent anything. The other workers' envs go on.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env]],
        batch_size: int | None = None,
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        merge_infos: bool = True,
        context: Any = Options.context,
        num_workers: NumWorkers = Options.num_workers,
        step_timeout: float | None = Options.step_timeout,
        reset_timeout: float | None = Options.reset_timeout,
        close_timeout: float = Options.close_timeout,
        max_restarts: int = Options.max_restarts,
        reward_shape: Shape = Options.reward_shape,
    ) -> None:
        self.autoreset_mode = conventions.autoreset_mode(autoreset_mode)
        self.merge_infos = bool(merge_infos)
        self.env_fns = list(env_fns)
        self.num_envs = len(self.env_fns)
        self.batch_size = self.num_envs if batch_size is None else batch_size
        if batch_size is not None:
            check_count("batch_size", batch_size, 1)
        if self.batch_size > self.num_envs:
            raise ValueError(f"batch_size is {batch_size}, but there are {self.num_envs} envs")
        options = Options.among(locals())
        self._engine = Engine(self.env_fns, options, Builder(), self._set_up)

    @property
    def pending(self) -> int:
        """How many results are still to come from `recv`."""
        return len(self._engine.find("pending"))

    def async_reset(
        self, seed: Any = None, options: conventions.ResetOptions = None, env_ids: Any = None
    ) -> None:
        """Starts to reset envs. Their first observations come from `recv`.

        Args:
            seed: An integer, which gives env i the seed `seed + i`, or one for each env that
                resets.
            options: A dict for all of those envs, or a list with a dict or None for each.
            env_ids: Idle envs to reset. By default all reset, and pending results are dropped.
        """
        envs = chosen_rows(env_ids, self.num_envs)
        resets = conventions.resets(conventions.seeds(seed, envs), options)
        if env_ids is None:
            self._engine.cancel()
        self._engine.send(dict(zip(envs, resets, strict=True)))

    def send(self, actions: Any, env_ids: Any) -> None:
        """Starts a step of each of `env_ids`, with its row of the batch `actions`.

        A busy, unknown or repeated id is a ValueError, and nothing is sent.
        """
        self._engine.step(actions, chosen_rows(env_ids, self.num_envs))

    def recv(
        self, timeout: float | None = None, *, count: int | None = None, env_ids: Any = None
    ) -> Batch:
        """Returns observations, rewards, terminations, truncations and infos, as copies.

        "env_id" in the infos tells each row's env. If the results that you ask for are not all
        pending, it raises `RuntimeError` at once.

        Args:
            timeout: Seconds after which it raises `multiprocessing.TimeoutError`.
            count: How many results to return, by default `batch_size`. The oldest come first.
            env_ids: Returns the results of these envs instead, in this order. The other envs'
                results and errors stay.
        """
        engine = self._engine
        if not (timeout is None or isinstance(timeout, numbers.Real)):
            raise TypeError(f"timeout must be seconds, not {timeout!r}. For envs, write env_ids=")
        if env_ids is None:
            awaited: Any = self._checked_count(count)
        elif count is not None:
            raise ValueError("recv() takes count or env_ids, not both")
        else:
            awaited = chosen_rows(env_ids, self.num_envs)
            for env in {*awaited}.difference(engine.find("pending", awaited)):
                raise RuntimeError(
                    f"recv() would wait forever: env {env} has not been sent an action or a reset"
                )
        if not engine.wait(awaited, timeout):
            raise multiprocessing.TimeoutError(f"recv() timed out after {timeout} s")
        envs = engine.find("ready", awaited) if env_ids is None else awaited
        result = engine.take(envs)[:5]
        if self.merge_infos:
            result[4]["env_id"] = np.array(envs, np.int32)
            result[4]["_env_id"] = np.ones(len(envs), bool)
        else:
            for env, info in zip(envs, result[4], strict=True):
                info["env_id"] = env
        return result

    def wait(self, count: int = 1, timeout: float | None = None) -> list[int]:
        """Waits until `count` envs have a result, and returns the ids of all that have one.

        It takes no result, so `recv(env_ids=pool.wait())` takes whatever is ready. The list may be
        short or empty: the wait ends after `timeout` seconds, never asks for more results than are
        pending, and with `count=0` does not block. An env that has failed ends the wait too, and
        comes first. The others are in the order of their arrival.
        """
        check_count("count", count, 0)
        self._engine.wait(int(count), timeout)
        return self._engine.find("ready")

    def _checked_count(self, count: int | None) -> int:
        if count is None:
            count = self.batch_size
        else:
            check_count("count", count, 0, " or None")
        if (coming := len(self._engine.find("pending", count))) < count:
            raise RuntimeError(
                f"recv() would wait forever: it needs {count} results, and only {coming} "
                "envs have been sent an action or a reset"
            )
        return count

    def _set_up(self, descriptions: list[Description]) -> Setup:
        spaces = conventions.single_spaces(descriptions)
        self.single_observation_space, self.single_action_space = spaces
        self.observation_space = batch_space(spaces[0], self.batch_size)
        self.action_space = batch_space(spaces[1], self.batch_size)
        return Setup(*spaces, self.autoreset_mode, merge_infos=self.merge_infos)
