"""evaluate: one episode for each seed, on whichever env is free."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode

from shmvec.engine import Engine, Options, Reset, check_count, checked_shape
from shmvec.fronts import conventions
from shmvec.progress import progress_bar

MAX_SEEDS = 1_000_000


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What `evaluate` returns. Each field has one entry for each seed, in the order given.

    `terminated` is False for an episode that was truncated, or cut at `max_steps`. `final_infos`
    has the info of each episode's last step.
    """

    seeds: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    final_infos: list[dict[str, Any]]


def evaluate(
    env_fn: Callable[[], Env],
    policy: Callable[..., Any],
    seeds: Iterable[int],
    *,
    num_envs: int = 16,
    max_steps: int | None = None,
    recurrent: bool = False,
    **options: Any,
) -> Evaluation:
    """Runs exactly one episode from each seed, with the results of a plain loop.

    Args:
        env_fn: Makes an env.
        policy: Maps a batch of observations to a batch of actions. The batch's size varies.
        seeds: Integers from 0 up, one for each episode.
        num_envs: How many episodes may run at once.
        max_steps: Where to cut an episode that has not ended.
        recurrent: Calls `policy(observations, env_ids, starts)`. `env_ids` has each row's env,
            below `num_envs`, and `starts` says whether the row is the first of an episode.
        options: ShmVectorEnv's keyword options, with `num_workers="auto"` by default. With
            `max_restarts`, an episode that is lost runs again from its seed.

    Raises what ShmVectorEnv would, after closing the envs.
    """
    check_count("num_envs", num_envs, 1)
    if max_steps is not None:
        check_count("max_steps", max_steps, 1, " or None")
    if not callable(policy):
        raise TypeError(f"policy must be a function of a batch of observations, not {policy!r}")
    if not callable(env_fn):
        raise TypeError(f"env_fn must be a function that makes an env, not {env_fn!r}")
    for name in options.keys() - vars(Options()).keys():
        raise TypeError(f"evaluate() has no option {name!r}. Set up the env in env_fn")
    chosen = Options(**{"num_workers": "auto", **options})
    result = _blank(seeds, checked_shape("reward_shape", chosen.reward_shape) or ())
    if not (count := len(result.seeds)):
        return result
    with contextlib.closing(Engine([env_fn] * min(num_envs, count), chosen)) as engine:
        with engine.open() as descriptions:
            observations = conventions.observation_space(descriptions)
            actions = conventions.action_space(descriptions)
            engine.attach(observations, actions, AutoresetMode.DISABLED, merge_infos=False)
        run = _Run(engine, result, max_steps)
        with progress_bar("evaluating", count) as report:
            while run.finished < count:
                run.advance(policy, recurrent)
                report(run.finished)
    return result


def _blank(seeds: Any, reward_shape: tuple[int, ...]) -> Evaluation:
    if isinstance(seeds, str) or not np.iterable(seeds):
        raise TypeError(f"seeds must be one for each episode, as in range(10), not {seeds!r}")
    listed = list(itertools.islice(seeds, MAX_SEEDS + 1))
    if (count := len(listed)) > MAX_SEEDS:
        raise ValueError(f"there may be at most {MAX_SEEDS} seeds")
    for place, seed in enumerate(listed):
        if not hasattr(seed, "__index__") or seed < 0:
            raise ValueError(f"seeds[{place}] must be an integer from 0 up, not {seed!r}")
    listed = list(map(int, listed))
    return Evaluation(
        np.array(listed, np.int64 if max(listed, default=0) < 2**63 else object),
        np.zeros((count, *reward_shape)),
        np.zeros(count, np.int64),
        np.zeros(count, bool),
        [{} for _ in listed],
    )


class _Run:
    """Each round waits for all envs, so the policy's batches do not depend on timing."""

    def __init__(self, engine: Engine, result: Evaluation, max_steps: int | None) -> None:
        self.finished = 0
        self._engine = engine
        self._result = result
        self._max_steps = max_steps or np.inf
        self._busy = np.arange(engine.num_envs)
        self._unassigned = iter(range(engine.num_envs, len(result.seeds)))
        # By env.
        self._episodes = self._busy.copy()  # the place of its seed
        self._steps = np.zeros(engine.num_envs, np.int64)  # that it has been sent
        self._returns = result.returns[: engine.num_envs].copy()
        self._start(self._busy.tolist())

    def advance(self, policy: Callable[..., Any], recurrent: bool) -> None:
        engine, envs = self._engine, self._busy
        engine.wait()
        over = self._steps >= self._max_steps
        over[engine.ended_envs()] = True
        if (over := over[envs]).any():
            self._finish(envs[over].tolist())  # their resets run while the policy does
            if not len(envs := envs[~over]):
                return
        observations, rewards, *_ = engine.take(ids := envs.tolist())
        self._returns[envs] += rewards
        rows = (envs.copy(), self._steps[envs] == 0) if recurrent else ()
        engine.step(conventions.policy_actions(policy(observations, *rows)), ids)
        self._steps[envs] += 1

    def _finish(self, envs: list[int]) -> None:
        _, rewards, terminations, truncations, infos = self._engine.take(envs)
        result, starting = self._result, []
        for row, env in enumerate(envs):
            if not (truncations[row] and "restart_cause" in infos[row]):
                episode = self._episodes[env]
                result.returns[episode] = self._returns[env] + rewards[row]
                result.lengths[episode] = self._steps[env]
                result.terminated[episode] = terminations[row]
                result.final_infos[episode] = infos[row]
                self.finished += 1
                self._episodes[env] = next(self._unassigned, -1)
            if self._episodes[env] >= 0:
                starting.append(env)
        self._busy = np.flatnonzero(self._episodes >= 0)
        self._start(starting)

    def _start(self, envs: list[int]) -> None:
        self._steps[envs] = self._returns[envs] = 0
        seeds = self._result.seeds
        self._engine.reset({env: Reset(seeds[self._episodes[env]], {}) for env in envs})
