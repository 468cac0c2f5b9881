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

from shmvec.engine.engine import Engine, checked_seed
from shmvec.engine.options import Settings, Workers, check_count, check_seconds
from shmvec.fronts import conventions
from shmvec.fronts.episodes import EnvState, Episodes, Record, Rules, Timestep
from shmvec.fronts.managed import ManagedEnv

ResetParams = Mapping[int, Mapping[str, Any] | None]


class EnvManager:
    """Steps any subset of envs, and resets them in the background. See docs/managers.md."""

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
        step_timeout: float | None = None,
        reset_timeout: float | None = None,
        connect_timeout: float | None = 60,
        close_timeout: float = 5.0,
        num_workers: Workers = None,
        context: Any = None,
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
        self._rules = Rules(
            episode_num, auto_reset, max_retry, retry == "renew", retry_waiting_time
        )
        self._settings = Settings(
            num_workers=num_workers,
            context=context,
            step_timeout=step_timeout,
            reset_timeout=reset_timeout,
            build_timeout=connect_timeout,
            close_timeout=close_timeout,
        )
        self._env_fns = [partial(ManagedEnv, env_fn) for env_fn in env_fns]
        self.env_num = len(self._env_fns)
        self._records = [Record() for _ in self._env_fns]
        self._launched: Episodes | None = None

    def launch(self, reset_param: ResetParams | None = None) -> None:
        """Builds and resets every env. If that fails, the manager is closed again."""
        if self._launched is not None:
            raise RuntimeError("the manager is already launched")
        self._records = [Record(seed=record.seed) for record in self._records]
        engine = Engine(self._env_fns, self._settings)
        try:
            descriptions = engine.start()
            self.observation_space = conventions.observation_space(descriptions)
            self.action_space = conventions.action_space(descriptions)
            engine.attach(self.observation_space, self.action_space, AutoresetMode.DISABLED)
            self._launched = Episodes(engine, self._rules, self._records)
            self.reset(dict.fromkeys(range(self.env_num)) | dict(reset_param or {}))
        except BaseException:
            self._launched = None
            engine.close()
            raise

    @property
    def _episodes(self) -> Episodes:
        if self._launched is None:
            raise ClosedEnvironmentError("the manager is not running: call launch() first")
        return self._launched

    @property
    def closed(self) -> bool:
        return self._launched is None

    @property
    def worker_pids(self) -> tuple[int, ...]:
        """For each env, the process that holds it."""
        return self._episodes.engine.worker_pids

    @property
    def env_states(self) -> dict[int, EnvState]:
        """Each env's state, as of the last call that waited for envs."""
        return {env: record.state for env, record in enumerate(self._records)}

    @property
    def done(self) -> bool:
        """Whether no env will run again without a call to reset()."""
        over = all(record.state in (EnvState.DONE, EnvState.ERROR) for record in self._records)
        return over and not (self._launched and self._launched.stepping)

    @property
    def ready_obs(self) -> dict[int, Any]:
        """The observation of each env that awaits an action.

        It only blocks if there is none, no step is out, and an env is being reset.
        """
        episodes = self._episodes
        episodes.pump(seconds=0)
        while True:
            ready = {
                env: record.obs
                for env, record in enumerate(self._records)
                if record.state is EnvState.RUN and env not in episodes.stepping
            }
            if ready or episodes.stepping or EnvState.RESET not in self.env_states.values():
                return ready
            episodes.pump()

    def step(self, actions: Mapping[int, Any]) -> dict[int, Timestep]:
        """Sends the actions, and returns the timesteps that are in, from earlier calls too."""
        episodes = self._episodes
        actions = {self._id(env): action for env, action in actions.items()}
        for env, action in actions.items():
            if env in episodes.stepping:
                raise ValueError(f"env {env} is busy: its last timestep has not been returned")
            if (state := self._records[env].state) is not EnvState.RUN:
                raise ValueError(f"env {env} cannot step: its state is {state.value!r}")
            episodes.engine.splitter.check(action, env)
        episodes.start_steps(actions)
        deadline = time.monotonic() + self._step_wait_timeout
        while missing := len(episodes.stepping) - len(episodes.timesteps):
            if (short := self._wait_num - len(episodes.timesteps)) > 0:
                episodes.pump(int(min(short, missing)))
            elif (left := deadline - time.monotonic()) > 0:
                episodes.pump(missing, left)
            else:
                break
        timesteps, episodes.timesteps = dict(sorted(episodes.timesteps.items())), {}
        episodes.stepping.difference_update(timesteps)
        return timesteps

    def reset(self, reset_param: ResetParams | None = None) -> None:
        """Resets the envs in `reset_param`, or all, and waits. Steps in flight are dropped.

        The parameters are keyword arguments for the env's reset. Later resets use them again,
        except for `seed`.
        """
        episodes = self._episodes
        chosen: ResetParams = dict.fromkeys(range(self.env_num))
        if reset_param is not None:
            chosen = {self._id(env): params for env, params in reset_param.items()}
        for env, params in chosen.items():
            episodes.await_idle(env)
            record = self._records[env]
            if params is not None:
                record.seed = checked_seed(env, params.get("seed", record.seed))
                record.params = {key: value for key, value in params.items() if key != "seed"}
            if (dropped := episodes.timesteps.pop(env, None)) and dropped.done and record.episodes:
                record.episodes -= 1
            episodes.stepping.discard(env)
            if reset_param is None or record.episodes >= self._rules.episode_num:
                record.episodes = 0
            record.failed_steps = record.failed_resets = 0
            episodes.start_reset(env)
        while any(self._records[env].state is EnvState.RESET for env in chosen):
            episodes.pump()

    def seed(self, seed: int | Sequence[int] | Mapping[int, int]) -> None:
        """Seeds each env's next reset. An integer gives env i the seed `seed + i`."""
        if not isinstance(seed, Mapping):
            seed = dict(enumerate(conventions.seeds(seed, range(self.env_num))))
        for env, value in {self._id(e): checked_seed(e, s) for e, s in seed.items()}.items():
            if self._launched is not None:
                self._launched.await_idle(env)  # or the reset in flight would use it up
            self._records[env].seed = value

    def get_attr(self, env_id: int, name: str) -> Any:
        return self._call(env_id, conventions.get_attr, name)

    def set_attr(self, env_id: int, name: str, value: Any) -> None:
        self._call(env_id, conventions.set_attr, name, value)
        self._episodes.engine.remember_call(name, [self._id(env_id)])

    def call(self, env_id: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of one env, once it has finished what it is doing."""
        conventions.check_callable_name(name)
        return self._call(env_id, conventions.call, name, args, kwargs)

    def _call(self, env_id: int, function: Callable[..., Any], name: str, *more: Any) -> Any:
        env, episodes = self._id(env_id), self._episodes
        episodes.await_idle(env)
        episodes.answers.pop(env, None)
        episodes.engine.send_calls(repr(name), function, {env: (name, *more)})
        while env not in episodes.answers:
            episodes.pump()
        value, error = episodes.answers.pop(env)
        if error is not None:
            raise error
        return value

    def _id(self, env_id: Any) -> int:
        if not 0 <= (env := operator.index(env_id)) < self.env_num:
            raise ValueError(f"there is no env {env}: the ids are 0 to {self.env_num - 1}")
        return env

    def close(self) -> None:
        """Closes the envs. launch() may be called again."""
        episodes, self._launched = self._launched, None
        if episodes is not None:
            episodes.engine.close()

    def __enter__(self) -> "EnvManager":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
