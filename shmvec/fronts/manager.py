"""EnvManager: steps any subset of envs, and resets them in the background."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium import Env, Space
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode

from shmvec.compat.abnormal import Abnormality
from shmvec.compat.building import Builder
from shmvec.engine import (
    Call,
    Description,
    Engine,
    NumWorkers,
    Options,
    Retries,
    Setup,
    Step,
    check_count,
    check_seconds,
    checked_seed,
    chosen_rows,
)
from shmvec.fronts import conventions
from shmvec.fronts.episodes import EnvState, Episodes, Timestep
from shmvec.fronts.front import Front, closing_on_error

ResetParams = Mapping[int, Mapping[str, Any] | None]


class EnvManager(Front):
    """Steps any subset of envs, and resets them in the background.

    Call `launch`, then give `step` an action for each env in `ready_obs`, until `done`. The manager
    also takes `ShmVectorEnv`'s `num_workers`, `context` and timeouts, and has its `apply`, `stats`
    and `worker_pids`. A reset in the background is limited only by `reset_timeout`.

    Args:
        env_fns: For each env, a function that makes it.
        episode_num: How many episodes each env runs.
        auto_reset: Whether an env that has ended is reset in the background. Its timestep has the
            terminal observation either way. Without a reset, the env is DONE.
        wait_num: `step` returns once this many timesteps are in. None waits for all.
        step_wait_timeout: Seconds that `step` waits for more than `wait_num`.
        max_retry: Attempts in a row at a step or a reset. A good step starts the count again.
        retry_type: "reset", or "renew" to build the env anew. A crash or timeout always renews.
        retry_waiting_time: Seconds before a retry.
        connect_timeout: Seconds for starting a worker and building an env.

    When an env fails:

    - A failed reset is tried again with the same seed, while attempts are left.
    - A failed step is never replayed. If attempts are left, it ends the episode with
      `truncated=True`, reward 0, `info["restarted"]` and `info["restart_cause"]`. That episode
      counts toward `episode_num`. If a worker dies while its env is idle, the env's next step is
      the one that fails.
    - With no attempt left, the env is in ERROR. The next `step` or `ready_obs` raises its
      exception, which has `env_id`. `reset({env_id: None})` brings the env back.
    - `reset`, `apply` and the calls to one env raise only the errors of what they have asked for. A
      call whose worker dies is not tried again, whichever env ended that worker.
    - An info that says "abnormal" puts the env in ERROR, with a warning in the log and no
      exception. Such a step's timestep is returned as it is, and such a reset is retried first.
    """

    observation_space: Space  # the spaces of one env, which exist from launch() on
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
        self._autoreset_limit = episode_num if auto_reset else 0
        self._options = Options.among(locals(), build_timeout=connect_timeout)
        limit, renew, delay = max_retry - 1, retry == "renew", retry_waiting_time
        self._retries = Retries(limit, renew, delay, in_a_row=True, revive=True, repeat_calls=False)
        self.env_fns = list(env_fns)
        self.env_num = len(self.env_fns)
        self._seeds: dict[int, list[int]] = {}  # shared with the engine; set before launch() too
        self._launched: Episodes | None = None
        self._last_states = dict.fromkeys(range(self.env_num), EnvState.INIT)  # while closed

    def launch(self, reset_param: ResetParams | None = None) -> None:
        """Builds and resets every env. `reset_param` is as in `reset`.

        `observation_space` and `action_space`, which are one env's, exist from here on. A
        constructor that fails is not tried again, and any failure here closes the manager. After
        `close`, it may be called again.
        """
        if not self.closed:
            raise RuntimeError("the manager is already launched")
        self._last_states = dict.fromkeys(range(self.env_num), EnvState.INIT)
        rest = Builder(Abnormality), self._set_up, self._retries, self._seeds
        engine = Engine(self.env_fns, self._options, *rest)
        with closing_on_error(self):
            self._launched = Episodes(engine, self.env_num, self._autoreset_limit)
            self.reset(dict.fromkeys(range(self.env_num)) | _by_env(reset_param or {}))

    def _set_up(self, descriptions: list[Description]) -> Setup:
        spaces = self.observation_space, self.action_space = conventions.single_spaces(descriptions)
        return Setup(*spaces, AutoresetMode.DISABLED)

    @property
    def _episodes(self) -> Episodes:
        if self._launched is None:
            raise ClosedEnvironmentError("the manager is not running: call launch() first")
        return self._launched

    @property
    def _engine(self) -> Engine:  # type: ignore[override]
        return self._episodes.engine

    @property
    def closed(self) -> bool:
        """Whether `launch` is needed before anything else."""
        return self._launched is None

    @property
    def env_states(self) -> dict[int, EnvState]:
        """Each env's state, as of the last call that waited for envs."""
        return self._launched.states() if self._launched else dict(self._last_states)

    @property
    def done(self) -> bool:
        """Whether every env is DONE or in ERROR, with no timestep or error left to return."""
        if (episodes := self._launched) is None:
            return {*self._last_states.values()} <= {EnvState.DONE, EnvState.ERROR}
        episodes.empty_inbox()
        running = episodes.engine.find("pending", 1) or episodes.engine.find("steppable", 1)
        return not (running or episodes.timesteps or episodes.errors)

    @property
    def ready_obs(self) -> dict[int, Any]:
        """`{env_id: observation}` of the envs that await an action.

        If there are none and no step is pending, it waits for an env that is being reset. Like
        `step`, it raises the error of any env that has no attempt left.
        """
        episodes, engine = self._episodes, self._engine
        episodes.pump(0)
        while True:
            episodes.raise_error(episodes.errors)
            idle = (env for env in engine.find("steppable") if env not in episodes.timesteps)
            ready = {env: episodes.records[env].obs for env in idle}
            if ready or episodes.timesteps or engine.find("step", 1) or not engine.find("pending"):
                return ready
            episodes.pump()

    def step(self, actions: Mapping[int, Any]) -> dict[int, Timestep]:
        """Sends `{env_id: action}`, and returns `{env_id: Timestep}` for the steps that have ended.

        Those include late steps of earlier calls, so `step({})` collects them. An env that is not
        in `ready_obs`, or a malformed action, is a `ValueError`, and nothing is sent. If an env's
        failure is raised, the actions have been sent, and the next call returns their timesteps.
        """
        episodes, engine = self._episodes, self._engine
        steps = {self._id(env): Step(action) for env, action in actions.items()}
        episodes.refuse_stepping(envs := list(steps))
        for env in steps.keys() - engine.find("steppable", envs):
            raise ValueError(f"env {env} cannot step: its state is {self.env_states[env].value!r}")
        engine.send(steps)
        deadline = time.monotonic() + self._step_wait_timeout
        while (missing := len(engine.find("step"))) and not episodes.errors:
            if (short := self._wait_num - len(episodes.timesteps)) > 0:
                episodes.pump(int(min(short, missing)))
            elif (left := deadline - time.monotonic()) > 0:
                episodes.pump(missing, left)
            else:
                break
        episodes.raise_error(episodes.errors)
        return episodes.hand_out()

    def reset(self, reset_param: ResetParams | None = None) -> None:
        """Resets the envs in `reset_param`, or all envs, and waits for them. It works after Ctrl-C.

        A pending timestep of these envs is dropped, and a pending error is logged instead of
        raised. Without arguments, every count of episodes starts again. With arguments, only the
        count of an env that has used its episodes up does.

        Args:
            reset_param: `{env_id: keywords}` for the envs' `reset`, as in `{0: {"options": ...}}`.
                Later resets use them again, except for `seed`. None keeps an env's earlier
                keywords, and {} clears them.
        """
        episodes = self._episodes
        episodes.empty_inbox()
        chosen: ResetParams = dict.fromkeys(range(self.env_num))
        if reset_param is not None:
            chosen = {self._id(env): params for env, params in _by_env(reset_param).items()}
        for env, params in chosen.items():
            record = episodes.records[env]
            if params is not None:
                self.seed({env: params["seed"]} if "seed" in params else {})
                record.params = {key: value for key, value in params.items() if key != "seed"}
            if reset_param is None or record.episodes >= self._episode_num:
                record.episodes = 0
        episodes.start_over(list(chosen))

    def seed(self, seed: int | Sequence[int] | Mapping[int, int]) -> None:
        """Seeds each env's next reset, unless that has already begun in the background.

        An integer gives env i the seed `seed + i`. A list or a dict has a seed for each env.
        """
        if not isinstance(seed, Mapping):
            seed = dict(enumerate(conventions.seeds(seed, range(self.env_num))))
        for env, value in {self._id(e): checked_seed(e, s) for e, s in seed.items()}.items():
            self._seeds.pop(env, None)
            self._seeds |= {} if value is None else {env: [value]}

    def get_attr(self, env_id: int, name: str) -> Any:
        """Waits until one env is idle, and returns its attribute from whichever wrapper has it."""
        return self._call(self._id(env_id), Call(name, conventions.get_attr, (name,)))[0]

    def set_attr(self, env_id: int, name: str, value: Any) -> None:
        """Sets an attribute of one env, once it is idle. A renewed env gets the value again."""
        self._call(self._id(env_id), Call(name, conventions.set_attr, (name, value), name))

    def call(self, env_id: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of one env, once it is idle, and returns the result."""
        conventions.check_callable_name(name)
        return self._call(self._id(env_id), Call(name, conventions.call, (name, args, kwargs)))[0]

    def _call(self, indices: Any, call: Call) -> Sequence[Any]:
        """Runs `call` once the envs are idle. A user's `apply` refuses a stepping env."""
        envs, episodes = chosen_rows(indices, self.env_num), self._episodes
        episodes.refuse_stepping(envs if call.is_users else [])
        while busy := episodes.engine.find("pending", envs):
            episodes.pump(busy)
        return super()._call(envs, call)

    def _id(self, env_id: Any) -> int:
        return chosen_rows([env_id], self.env_num)[0]

    def _end(self, timeout: float | None) -> None:
        if (episodes := self._launched) is not None:
            with contextlib.suppress(ClosedEnvironmentError):
                self._last_states = episodes.states()
            self._launched = None
            episodes.engine.close(timeout)


def _by_env(reset_param: Any) -> dict[int, Any]:
    try:
        return dict(reset_param)
    except (TypeError, ValueError):
        raise TypeError(
            f"reset_param must be a dict of keywords by env, as in {{0: {{'options': ...}}}}, not "
            f"{reset_param!r}"
        ) from None
