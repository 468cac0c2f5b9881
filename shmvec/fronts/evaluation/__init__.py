"""evaluate: one episode for each seed, on whichever env is free."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode

from shmvec.engine import (
    Description,
    Engine,
    Options,
    Reset,
    Setup,
    Step,
    check_count,
    checked_shape,
)
from shmvec.errors import blame
from shmvec.fronts import conventions
from shmvec.fronts.evaluation.seed_check import SeedCheck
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

    Raises ValueError if the check fails, and what ShmVectorEnv would, after closing the envs. An
    env's error has the seed of its episode as `seed`, and in a note.
    """
    check_count("num_envs", num_envs, 1)
    if max_steps is not None:
        check_count("max_steps", max_steps, 1, " or None")
    if not callable(policy):
        raise TypeError(f"policy must be a function of a batch of observations, not {policy!r}")
    if not callable(env_fn):
        raise TypeError(f"env_fn must be a function that makes an env, not {env_fn!r}")
    for name in options.keys() - (vars(Options()).keys() - {"reset_ahead"}):
        raise TypeError(f"evaluate() has no option {name!r}. Set up the env in env_fn")
    chosen = Options(**options)
    result = _blank(seeds, checked_shape("reward_shape", chosen.reward_shape) or ())
    if not (count := len(result.seeds)):
        return result
    run = _Run([env_fn] * min(num_envs, count), chosen, result, max_steps, check_seeds)
    with contextlib.closing(run.engine), progress_bar("evaluating", count) as report:
        try:
            run.start()
            while run.engine.find("pending", 1):
                run.advance(policy, recurrent)
                report(run.finished)
        except Exception as error:
            run.name_seed(error)
            raise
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
        self, env_fns: list[Any], options: Options, result: Evaluation, max_steps: Any, check: bool
    ) -> None:
        self.finished = 0
        self._result = result
        self._max_steps = max_steps or np.inf
        self._check: Any = check  # from the set-up on the SeedCheck, and None once that has passed
        self._repeater: int | None = None  # the env that repeats the first episode for the check
        self._unassigned = iter(range(len(result.seeds)))
        # By env.
        self._episodes = np.full(len(env_fns), _NO_EPISODE)  # the place of its seed
        self._steps = np.zeros(len(env_fns), np.int64)  # that it has been sent
        self._returns = result.returns[: len(env_fns)].copy()
        self.engine = Engine(env_fns, options, conventions.single_agent, self._set_up)

    def _set_up(self, descriptions: list[Description]) -> Setup:
        spaces = conventions.single_spaces(descriptions)
        self._check = self._check and SeedCheck(int(self._result.seeds[0]), *spaces)
        return Setup(*spaces, AutoresetMode.DISABLED, merge_infos=False, seeds_globals=True)

    def start(self) -> None:
        if self._check:
            self._check.start(self.engine)
            self._episodes[0] = next(self._unassigned)
        self._assign()

    def name_seed(self, error: Exception) -> None:
        """If it is an env's. An env without an episode has run the first seed, for the check."""
        if (env := getattr(error, "env_id", -1)) in range(len(self._episodes)):
            seed = vars(error)["seed"] = int(self._result.seeds[max(0, self._episodes[env])])
            blame(error, env, f"in the episode with seed {seed}")

    def advance(self, policy: Callable[..., Any], recurrent: bool) -> None:
        engine, envs = self.engine, np.flatnonzero(self._episodes != _NO_EPISODE)
        engine.wait()
        if failed := engine.find("error"):
            engine.take(failed)  # which raises
        over = self._steps >= self._max_steps
        over[engine.find("ended")] = True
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
        observations, rewards, *_ = batch = self.engine.take(ids := envs.tolist())
        self._show(ids, batch, last=False)
        self._returns[envs] += rewards
        rows = (envs.copy(), self._steps[envs] == 0) if recurrent else ()
        self.engine.step(actions := conventions.policy_actions(policy(observations, *rows)), ids)
        self._steps[envs] += 1
        if self._check and self._check.playing and ids[0] == 0:
            self._check.note_action(actions)

    def _finish(self, envs: list[int]) -> None:
        _, rewards, terminations, _, infos, _ = batch = self.engine.take(envs)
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
            for env in [env for env in free if env > 0 or len(self._steps) == 1][:1]:
                self._repeater, seeds[env] = env, self._check.seed
        free = [env for env in free if env != self._repeater]
        for env, episode in zip(free, self._unassigned, strict=False):
            self._episodes[env], seeds[env] = episode, self._result.seeds[episode]
        self._start(seeds)

    def _start(self, seeds: dict[int, Any]) -> None:
        if envs := list(seeds):
            self._steps[envs] = self._returns[envs] = 0
            self.engine.send({env: Reset(seed, {}) for env, seed in seeds.items()})

    def _show(self, envs: list[int], batch: Any, last: bool) -> None:
        """Lets the check see the results of the first episode, which env 0 plays."""
        if self._check and self._check.playing and envs[0] == 0:
            self._check.note_result(self._steps[0], batch, last)

    def _repeat(self, env: int) -> None:
        batch = self.engine.take([env])
        if _is_lost(batch, 0):
            self._start({env: self._check.seed})
        elif actions := self._check.next_actions(self._steps[env], batch):
            self.engine.send({env: Step(actions[0])})
            self._steps[env] += 1
        else:
            self._check = self._repeater = None


def _is_lost(batch: Any, row: int) -> bool:
    """Whether a restart has cut the episode short."""
    return row in batch[5] and batch[5][row].lost
