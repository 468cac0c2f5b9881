"""evaluate: one episode for each seed, on whichever env is free."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode

from shmvec.engine import Batch, Engine, Options, Reset, check_count, checked_shape
from shmvec.fronts import conventions
from shmvec.fronts.seed_check import SeedCheck
from shmvec.progress import progress_bar

MAX_SEEDS = 1_000_000
_NO_EPISODE = -1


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
    check_seeds: bool = True,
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
        check_seeds: Whether to check that an episode depends on its seed alone. That costs about
            one more reset of each env, and up to 1,000 steps of the first episode a second time.
        options: ShmVectorEnv's keyword options. By default each env has a process of its own. With
            `max_restarts`, an episode that is lost runs again from its seed.

    An episode's seed also seeds the global `np.random`, `random` and torch of its env's worker.

    Raises ValueError if the check fails, and what ShmVectorEnv would, after closing the envs.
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
    chosen = Options(**options)
    result = _blank(seeds, checked_shape("reward_shape", chosen.reward_shape) or ())
    if not (count := len(result.seeds)):
        return result
    with contextlib.closing(Engine([env_fn] * min(num_envs, count), chosen)) as engine:
        with engine.open() as descriptions:
            observations = conventions.observation_space(descriptions)
            actions = conventions.action_space(descriptions)
            mode = AutoresetMode.DISABLED
            engine.attach(observations, actions, mode, merge_infos=False, seeds_globals=True)
        check = SeedCheck(int(result.seeds[0]), observations, actions) if check_seeds else None
        with progress_bar("evaluating", count) as report:
            run = _Run(engine, result, max_steps, check)
            while engine.outstanding:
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

    def __init__(
        self, engine: Engine, result: Evaluation, max_steps: int | None, check: SeedCheck | None
    ) -> None:
        self.finished = 0
        self._engine = engine
        self._result = result
        self._max_steps = max_steps or np.inf
        self._check = check  # None once it has passed
        self._repeater: int | None = None  # the env that repeats the first episode for the check
        self._unassigned = iter(range(len(result.seeds)))
        # By env.
        self._episodes = np.full(engine.num_envs, _NO_EPISODE)  # the place of its seed
        self._steps = np.zeros(engine.num_envs, np.int64)  # that it has been sent
        self._returns = result.returns[: engine.num_envs].copy()
        if check:
            check.start(engine)
            self._episodes[0] = next(self._unassigned)
        self._assign()

    def advance(self, policy: Callable[..., Any], recurrent: bool) -> None:
        engine, envs = self._engine, np.flatnonzero(self._episodes != _NO_EPISODE)
        engine.wait()
        over = self._steps >= self._max_steps
        over[engine.ended_envs()] = True
        if (over := over[envs]).any():
            self._finish(envs[over].tolist())
            envs = envs[~over]
        if over.any() or self._check:
            if self._repeater is not None:
                self._repeat(self._repeater)
            self._assign()  # the resets run while the policy does
        if len(envs):
            self._act(envs, policy, recurrent)

    def _act(self, envs: np.ndarray, policy: Callable[..., Any], recurrent: bool) -> None:
        observations, rewards, *_ = batch = self._engine.take(ids := envs.tolist())
        self._show(ids, batch, last=False)
        self._returns[envs] += rewards
        rows = (envs.copy(), self._steps[envs] == 0) if recurrent else ()
        self._engine.step(actions := conventions.policy_actions(policy(observations, *rows)), ids)
        self._steps[envs] += 1
        if self._check and self._check.playing and ids[0] == 0:
            self._check.note_action(actions)

    def _finish(self, envs: list[int]) -> None:
        _, rewards, terminations, _, infos = batch = self._engine.take(envs)
        if not _is_lost(batch, 0):
            self._show(envs, batch, last=True)
        result = self._result
        for row, env in enumerate(envs):
            episode = self._episodes[env]
            if _is_lost(batch, row):
                self._start({env: result.seeds[episode]})
                continue
            result.returns[episode] = self._returns[env] + rewards[row]
            result.lengths[episode] = self._steps[env]
            result.terminated[episode] = terminations[row]
            result.final_infos[episode] = infos[row]
            self.finished += 1
            self._episodes[env] = _NO_EPISODE

    def _assign(self) -> None:
        """Gives each free env the next seed, and one of them the check's episode if that is due."""
        free = np.flatnonzero(self._episodes == _NO_EPISODE).tolist()
        seeds = {}
        if self._check and not self._check.playing and self._repeater is None:
            # Env 0 would hide whatever sets one env apart from the others.
            for env in [env for env in free if env > 0 or self._engine.num_envs == 1][:1]:
                self._repeater, seeds[env] = env, self._check.seed
        free = [env for env in free if env != self._repeater]
        for env, episode in zip(free, self._unassigned, strict=False):
            self._episodes[env], seeds[env] = episode, self._result.seeds[episode]
        self._start(seeds)

    def _start(self, seeds: dict[int, Any]) -> None:
        if envs := list(seeds):
            self._steps[envs] = self._returns[envs] = 0
            self._engine.reset({env: Reset(seed, {}) for env, seed in seeds.items()})

    def _show(self, envs: list[int], batch: Batch, last: bool) -> None:
        """Lets the check see the results of the first episode, which env 0 plays."""
        if self._check and self._check.playing and envs[0] == 0:
            self._check.note_result(self._steps[0], batch, last)

    def _repeat(self, env: int) -> None:
        assert self._check is not None
        batch = self._engine.take([env])
        if _is_lost(batch, 0):
            self._start({env: self._check.seed})
        elif actions := self._check.next_actions(self._steps[env], batch):
            self._engine.step_each({env: actions[0]})
            self._steps[env] += 1
        else:
            self._check = self._repeater = None


def _is_lost(batch: Batch, row: int) -> bool:
    """Whether a restart has cut the episode short."""
    return bool(batch[3][row] and "restart_cause" in batch[4][row])
