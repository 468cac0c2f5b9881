"""The manager's public methods."""

import math
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from gymnasium import Env, Space
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode

from shmvec.engine import (
    Call,
    Engine,
    NumWorkers,
    Op,
    Options,
    RetryLimit,
    check_count,
    check_seconds,
    checked_seed,
)
from shmvec.fronts import applying, conventions
from shmvec.fronts.abnormal import Abnormal, ManagedEnv
from shmvec.fronts.episodes import EnvState, Episodes, Record, Timestep

ResetParams = Mapping[int, Mapping[str, Any] | None]


class EnvManager:
    """Steps any subset of envs, and resets them in the background.

    Call `launch`, then give `step` an action for each env in `ready_obs`, until `done`.

    Args:
        env_fns: For each env, a function that makes it.
        episode_num: How many episodes each env runs.
        auto_reset: Whether an env that has ended is reset in the background.
        wait_num: `step` returns once this many timesteps are in. None waits for all.
        step_wait_timeout: Seconds that `step` waits for more than `wait_num`.
        max_retry: Attempts in a row at a step or a reset, before the env is in ERROR and its
            exception is raised. A step that fails before then ends its episode as truncated.
        retry_type: "reset", or "renew" to build the env anew. A crash or timeout always renews.
        retry_waiting_time: Seconds before a retry.
        connect_timeout: Seconds for starting a worker and building an env.
        step_timeout, reset_timeout, close_timeout, num_workers, context: As in ShmVectorEnv.
    """

    observation_space: Space  # of one env; these two exist from launch() on
    action_space: Space

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env]],
        *,
        episode_num: float = math.inf,
        auto_reset: bool = True,
        wait_num: float | None = None,
        step_wait_timeout: float | None = None,
        max_retry: int = 1,
        retry_type: str = "reset",
        retry_waiting_time: float = 0.1,
        step_timeout: float | None = Options.step_timeout,
        reset_timeout: float | None = Options.reset_timeout,
        connect_timeout: float | None = 60,
        close_timeout: float = Options.close_timeout,
        num_workers: NumWorkers = Options.num_workers,
        context: Any = Options.context,
    ) -> None:
        self._wait_num = math.inf if wait_num is None else wait_num
        self._step_wait_timeout = step_wait_timeout or 0
        for name, count in {"episode_num": episode_num, "wait_num": self._wait_num}.items():
            if count != math.inf:
                check_count(name, count, 1, " or infinity")
        check_count("max_retry", max_retry, 1)
        check_seconds("step_wait_timeout", self._step_wait_timeout)
        check_seconds("retry_waiting_time", retry_waiting_time)
        if connect_timeout is not None:
            check_seconds("connect_timeout", connect_timeout, zero=False)
        if (retry := str(retry_type).lower()) not in ("reset", "renew"):
            raise ValueError(f'retry_type must be "reset" or "renew", not {retry_type!r}')
        self._episode_num = episode_num
        self._auto_reset = auto_reset
        self._options = Options.among(locals(), build_timeout=connect_timeout)
        shared = num_workers is not None
        self._new_retries = partial(
            RetryLimit, max_retry, retry == "renew", retry_waiting_time, Abnormal, shared
        )
        self._env_fns = [partial(ManagedEnv, env_fn, env) for env, env_fn in enumerate(env_fns)]
        self.env_num = len(self._env_fns)
        self._records = [Record() for _ in self._env_fns]
        self._launched: Episodes | None = None  # it outlives close(), for `env_states`

    def launch(self, reset_param: ResetParams | None = None) -> None:
        """Builds and resets every env, those in `reset_param` with their keywords for `reset`.

        `observation_space` and `action_space` exist from here on. A constructor that fails is not
        tried again, and any failure closes the manager.
        """
        if not self.closed:
            raise RuntimeError("the manager is already launched")
        self._launched = None
        self._records = [Record(seed=record.seed) for record in self._records]
        engine = Engine(self._env_fns, self._options, retries := self._new_retries())
        with engine.open() as descriptions:
            self.observation_space = conventions.observation_space(descriptions)
            self.action_space = conventions.action_space(descriptions)
            engine.attach(self.observation_space, self.action_space, AutoresetMode.DISABLED)
            episode_num = self._episode_num if self._auto_reset else 0
            self._launched = Episodes(engine, retries, self._records, episode_num)
            self.reset(dict.fromkeys(range(self.env_num)) | _by_env(reset_param or {}))

    @property
    def _episodes(self) -> Episodes:
        if self._launched is None or self._launched.engine.closed:
            raise ClosedEnvironmentError("the manager is not running: call launch() first")
        return self._launched

    @property
    def closed(self) -> bool:
        """Whether `launch` is needed before anything else."""
        return self._launched is None or self._launched.engine.closed

    @property
    def worker_pids(self) -> tuple[int, ...]:
        """For each env, the process that holds it."""
        return self._episodes.engine.worker_pids

    @property
    def env_states(self) -> dict[int, EnvState]:
        """Each env's state, as of the last call that waited for envs."""
        envs, episodes = range(self.env_num), self._launched
        return {env: episodes.state(env) if episodes else EnvState.INIT for env in envs}

    @property
    def done(self) -> bool:
        """Whether no env will run again without a call to reset()."""
        if (episodes := self._launched) is None:
            return False
        if not self.closed:
            episodes.empty_inbox()
            if episodes.timesteps:
                return False
        over = EnvState.DONE, EnvState.ERROR
        return all(episodes.state(env) in over for env in range(self.env_num))

    @property
    def ready_obs(self) -> dict[int, Any]:
        """The observation of each env that awaits an action.

        It only blocks if there is none, no step is out, and an env is being reset.
        """
        episodes = self._episodes
        engine = episodes.engine
        episodes.pump(seconds=0)
        while True:
            idle = (env for env in engine.steppable_envs() if env not in episodes.timesteps)
            ready = {env: self._records[env].obs for env in idle}
            if ready or episodes.timesteps or engine.envs_with(Op.STEP) or not engine.outstanding:
                return ready
            episodes.pump()

    def step(self, actions: Mapping[int, Any]) -> dict[int, Timestep]:
        """Sends {env_id: action}, and returns the timesteps that are in, from earlier calls too.

        An env that is not in `ready_obs`, or a malformed action, is a ValueError, and nothing is
        sent. If an env's exception is raised, the others' timesteps come with the next call.
        """
        episodes = self._episodes
        engine = episodes.engine
        episodes.empty_inbox()
        actions = {self._id(env): action for env, action in actions.items()}
        for env in actions.keys() - (set(engine.steppable_envs()) - episodes.timesteps.keys()):
            if engine.status(env).op == Op.CALL:  # one that was interrupted
                episodes.await_idle(env)
            episodes.refuse_stepping(env)
            if (state := episodes.state(env)) is not EnvState.RUN:
                raise ValueError(f"env {env} cannot step: its state is {state.value!r}")
        engine.step_each(actions)
        deadline = time.monotonic() + self._step_wait_timeout
        while missing := len(engine.envs_with(Op.STEP)):
            if (short := self._wait_num - len(episodes.timesteps)) > 0:
                episodes.pump(int(min(short, missing)))
            elif (left := deadline - time.monotonic()) > 0:
                episodes.pump(missing, left)
            else:
                break
        return episodes.hand_out()

    def reset(self, reset_param: ResetParams | None = None) -> None:
        """Resets the envs in `reset_param`, or all, and waits. Steps in flight are dropped.

        The parameters, by env, are keyword arguments for the env's reset. Later resets use them
        again, except for `seed`. None keeps the earlier ones, and {} clears them. This is the way
        back from ERROR and from Ctrl-C. Without arguments it starts every count of episodes again.
        """
        episodes = self._episodes
        episodes.empty_inbox()
        chosen: ResetParams = dict.fromkeys(range(self.env_num))
        if reset_param is not None:
            chosen = {self._id(env): params for env, params in _by_env(reset_param).items()}
        for env, params in chosen.items():
            record = self._records[env]
            if params is not None:
                record.seed = checked_seed(env, params.get("seed", record.seed))
                record.params = {key: value for key, value in params.items() if key != "seed"}
            if reset_param is None or record.episodes >= self._episode_num:
                record.episodes = 0
        episodes.start_over(list(chosen))
        while resetting := chosen.keys() & episodes.engine.envs_with(Op.RESET):
            episodes.pump(len(resetting))

    def seed(self, seed: int | Sequence[int] | Mapping[int, int]) -> None:
        """Seeds each env's next reset, which is not one that has begun in the background.

        An integer gives env i the seed `seed + i`.
        """
        if not isinstance(seed, Mapping):
            seed = dict(enumerate(conventions.seeds(seed, range(self.env_num))))
        for env, value in {self._id(e): checked_seed(e, s) for e, s in seed.items()}.items():
            self._records[env].seed, self._records[env].seed_sent = value, False

    def get_attr(self, env_id: int, name: str) -> Any:
        """An attribute of one env, from whichever wrapper has it, once the env is idle."""
        return self._call(env_id, Call(name, conventions.get_attr, (name,)))

    def set_attr(self, env_id: int, name: str, value: Any) -> None:
        """Sets an attribute of one env, once it is idle. A renewed env gets the value again."""
        self._call(env_id, Call(name, conventions.set_attr, (name, value), replay_key=name))

    def call(self, env_id: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of one env, once it is idle, and returns the result."""
        conventions.check_callable_name(name)
        return self._call(env_id, Call(name, conventions.call, (name, args, kwargs)))

    def apply(
        self, fn: Callable[..., Any], /, *args: Any, indices: Any = None, persist: bool = False
    ) -> tuple[Any, ...]:
        """Runs `fn(env, *args)` where each env lives, as ShmVectorEnv's does.

        It waits for resets in the background. An env whose timestep `step` has yet to return is a
        ValueError, and then nothing runs.
        """
        envs, episodes = applying.chosen_envs(indices, self.env_num), self._episodes
        call = applying.call_of(fn, args, persist, wrapped=True)
        episodes.empty_inbox()
        for env in envs:
            episodes.refuse_stepping(env)
        return episodes.call(envs, call)

    def _call(self, env_id: int, call: Call) -> Any:
        return self._episodes.call([self._id(env_id)], call)[0]

    def _id(self, env_id: Any) -> int:
        if not 0 <= (env := operator.index(env_id)) < self.env_num:
            raise ValueError(f"there is no env {env}: the ids are 0 to {self.env_num - 1}")
        return env

    def close(self) -> None:
        """Closes the envs and ends the workers. `launch` may be called again."""
        if self._launched is not None:
            self._launched.engine.close()

    def __enter__(self) -> "EnvManager":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _by_env(reset_param: Any) -> dict[int, Any]:
    try:
        return dict(reset_param)
    except (TypeError, ValueError):
        raise TypeError(
            f"reset_param must be a dict of keywords by env, as in {{0: {{'options': ...}}}}, not "
            f"{reset_param!r}"
        ) from None
