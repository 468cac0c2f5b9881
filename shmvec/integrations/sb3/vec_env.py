"""Stable-Baselines3's VecEnv on the engine, with DummyVecEnv's results."""

import bisect
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.error import NoAsyncCallError
from gymnasium.vector import AutoresetMode
from stable_baselines3.common import env_util
from stable_baselines3.common.vec_env.base_vec_env import (
    VecEnv,
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
)
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from shmvec.compat.building import Builder
from shmvec.compat.foreign import single_agent
from shmvec.engine import (
    Batch,
    Call,
    Description,
    Engine,
    NumWorkers,
    Options,
    Reset,
    ResetAhead,
    Rollout,
    RolloutRequest,
    Rows,
    Setup,
    may_run_twice,
)
from shmvec.fronts import conventions
from shmvec.fronts.batches import Batches
from shmvec.fronts.front import Front, closing_on_error
from shmvec.integrations.sb3.batches import VecEnvBatch
from shmvec.native.infos import set_unless


class ShmVecEnv(Front, VecEnv):
    """Replaces Stable-Baselines3's `SubprocVecEnv` or `DummyVecEnv`, with `DummyVecEnv`'s results.

    It also takes `ShmVectorEnv`'s `num_workers`, `caller_steps`, timeouts, `max_restarts` and
    `reset_ahead`, raises that class's errors, and has its `apply`, `stats` and `worker_pids`. It
    has no `rollout`, but shmvec's `PPO` and `A2C` collect with one. In every method, `indices` is
    an env's number, a sequence of them, or None for all.

    Args:
        env_fns: For each env, a function that makes it. If they all return `VecEnv`s, the rows of
            those become this one's, in order. `apply`, `stats`, `worker_pids` and a restart then
            take each of them for one env, and all else works by row.
        start_method: "fork", "forkserver" or "spawn". The default is multiprocessing's.

    A restart looks like a time limit, with `info["restarted"]`. It runs the env's factory again: a
    `Monitor` goes on with its file, but what `env_method` has changed is gone. So change envs with
    `set_attr` or `apply(..., persist=True)`.
    """

    # For RolloutMixin. `_replayed` is a step of a rollout, for `step_wait` to return. `_watcher` is
    # told of each use of the envs, by name.
    _replayed: Batch | None = None
    _watcher: Callable[[str], None] | None = None
    _batches: Batches | None = None  # None if the envs are single

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env | VecEnv]],
        start_method: str | None = None,
        *,
        num_workers: NumWorkers = Options.num_workers,
        caller_steps: bool = Options.caller_steps,
        step_timeout: float | None = Options.step_timeout,
        reset_timeout: float | None = Options.reset_timeout,
        close_timeout: float = Options.close_timeout,
        max_restarts: int = Options.max_restarts,
        reset_ahead: ResetAhead = Options.reset_ahead,
    ) -> None:
        self.env_fns, self.closed = list(env_fns), False
        if reset_ahead is True and _are_from_make_vec_env(self.env_fns):
            reset_ahead = self.env_fns
        options = Options.among(locals(), context=start_method)
        self._engine = Engine(self.env_fns, options, Builder(self._adapter), self._set_up)
        with closing_on_error(self):
            super().__init__(*self._shape)
        self.metadata = self._metadata

    @property
    def envs(self) -> NoReturn:
        """Raises AttributeError, since only a `DummyVecEnv` has its envs at hand."""
        raise AttributeError("a ShmVecEnv has no .envs: use get_attr, env_method or apply")

    def reset(self) -> VecEnvObs:
        """Resets every env, with the seeds and options that were set. A pending step is dropped."""
        self._tell_watcher("reset")
        self._engine.cancel()
        self._engine.send(self._resets(self._options))
        self._engine.wait()
        observations, *_, self.reset_infos = self._take()
        self._reset_seeds()
        self._reset_options()
        return _ordered(observations)

    def step_async(self, actions: np.ndarray) -> None:
        """Starts a step of each env, with its row of `actions`."""
        self._tell_watcher("step")
        self._engine.step(actions)

    def step_wait(self) -> VecEnvStepReturn:
        """Returns the step's observations, rewards, dones and infos. Ended envs are reset."""
        if self._replayed is None:
            if not self._engine.find("step", 1):
                raise NoAsyncCallError("step_wait() needs a call to step_async() first", "step")
            self._engine.wait()
        observations, rewards, terminations, truncations, infos = self._replayed or self._take()
        dones = terminations | truncations
        if self._batches:
            ended = dones.nonzero()[0].tolist()
        else:
            ended = set_unless(infos, "TimeLimit.truncated", False, dones)
        for env in ended:
            reset_info = self.reset_infos[env] = infos[env]
            info = infos[env] = reset_info.pop("final_info")
            if "final_obs" in reset_info:  # a batch has told its own endings
                info["TimeLimit.truncated"] = not terminations[env]
                info["terminal_observation"] = reset_info.pop("final_obs")
        return _ordered(observations), rewards.astype(np.float32), dones, infos

    def _end(self, timeout: float | None) -> None:
        self.closed = True
        super()._end(timeout)

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Returns each env's frame, or warns and gives None if the mode is not rgb_array."""
        if self.render_mode != "rgb_array":
            warnings.warn(
                f"images need rgb_array, not render mode {self.render_mode}", stacklevel=2
            )
            return [None] * self.num_envs
        return self._ask(None, Call("render", _method, ("render", (), {})), "get_images")

    def has_attr(self, attr_name: str) -> bool:
        """Whether every env has this attribute, in any of its wrappers."""
        return all(self._ask(None, Call(attr_name, _has_attr, (attr_name,)), "has_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Returns the attribute of each env, from whichever wrapper has it."""
        call = Call(attr_name, conventions.get_attr, (attr_name,))
        return self._ask(indices, call, "get_attr", attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Sets the attribute on each env's outermost wrapper, and again after a restart."""
        call = Call(attr_name, setattr, (attr_name, value), replay_key=attr_name)
        self._ask(indices, call, "set_attr", attr_name, value)

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        """Calls a method of each env, and returns the results.

        With `reset_ahead`, a method that returns None is then called on the row's other env too.
        """
        arguments = method_name, method_args, method_kwargs
        call = Call(method_name, _method, arguments, is_method=method_name != "render")
        return self._ask(indices, call, "env_method", method_name, *method_args, **method_kwargs)

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None
    ) -> list[bool]:
        """Whether each env has a wrapper of this class."""
        call = Call(wrapper_class.__name__, env_util.is_wrapped, (wrapper_class,))
        return self._ask(indices, call, "env_is_wrapped", wrapper_class)

    def _rollout(self, policy: Callable[[Any, Rows], Any], steps: int) -> Rollout:
        """Its `infos` are an array of dicts, by step and env."""
        request = RolloutRequest(policy, conventions.policy_actions, steps, None, None)
        return self._engine.rollout(request)[0]

    def _tell_watcher(self, name: str) -> None:
        if self._watcher is not None:
            self._watcher(name)

    def _set_up(self, descriptions: list[Description]) -> Setup:
        self._metadata = dict(descriptions[0].metadata)
        setup, self._shape = self._describe(descriptions)
        return replace(setup, lockstep=True, merge_infos=False, may_not_render=True)

    def _describe(self, descriptions: list[Description]) -> tuple[Setup, tuple[int, Space, Space]]:
        """Takes the first env's spaces for all, as Stable-Baselines3 does."""
        spaces, mode = descriptions[0][:2], AutoresetMode.SAME_STEP
        self._batches = batches = Batches.among(descriptions, mode)
        if batches is None:
            return Setup(*spaces, mode), (len(descriptions), *spaces)
        return Setup(*spaces, mode, sizes=batches.sizes), (batches.rows, *spaces)

    @staticmethod
    def _adapter(env: Any, index: int) -> Any:
        """Checks a new env in its worker. Stable-Baselines3 converts an old Gym env itself."""
        if isinstance(env, VecEnv):
            return VecEnvBatch(env)
        is_gyms = any(cls.__module__ == "gym.core" for cls in type(env).__mro__)
        return _patch_env(env if is_gyms else single_agent(env))

    def _resets(self, options: list[dict[str, Any]]) -> dict[int, Reset]:
        seeds, by_env = self._seeds, list[Any](options)
        if self._batches:
            seeds = [seeds[span.start] for span in self._batches.spans]
            by_env = [any(options[span]) and options[span] for span in self._batches.spans]
        return {
            env: Reset(seeds[env], {"options": each} if each else {})
            for env, each in enumerate(by_env)
        }

    def _take(self) -> Batch:
        return self._engine.take()[:5]

    def _rows(self, indices: Any, count: int | None = None) -> list[int]:
        rows = range(count or self.num_envs)
        if indices is None:
            return list(rows)
        if np.asarray(indices).dtype == bool:
            raise ValueError("indices must be integers; for a mask, use np.flatnonzero")
        try:
            return [rows[i] for i in (indices if np.iterable(indices) else [indices])]
        except IndexError:
            raise IndexError(f"indices {indices!r} are not all below {len(rows)}") from None

    def _ask(
        self, indices: Any, call: Call, method: str, /, *args: Any, **kwargs: Any
    ) -> list[Any]:
        """Makes `call` in single envs, or calls that `method` of each batch on its rows."""
        if self._batches is None:
            return self._call(indices, call)
        self._tell_watcher(call.name)
        firsts, own_rows = [span.start for span in self._batches.spans], dict[int, list[int]]()
        owners = [(bisect.bisect(firsts, row) - 1, row) for row in self._rows(indices)]
        for env, row in owners:
            own_rows.setdefault(env, []).append(row - firsts[env])
        calls = {
            env: Call(
                call.name,
                VecEnvBatch.call,
                (method, args, kwargs, rows),
                call.replay_key and (call.replay_key, *rows),
            )
            for env, rows in own_rows.items()
        }
        results = dict(zip(calls, map(iter, self._engine.call(calls)), strict=True))
        return [next(results[env]) for env, _ in owners]

    def _call(self, indices: Any, call: Call) -> list[Any]:
        self._tell_watcher(call.name)
        envs = self._rows(indices, len(self.env_fns))
        if len(set(envs)) < len(envs):
            return [self._call([env], call)[0] for env in envs]
        return list(super()._call(envs, call))


def _are_from_make_vec_env(env_fns: list[Any]) -> bool:
    """Such factories differ only in their Monitor's file and the seed of their action space."""
    names = {
        (inspect.getmodule(each), getattr(each, "__qualname__", "").split(".")[0])
        for each in env_fns
    }
    if names != {(env_util, "make_vec_env")}:
        return False
    return may_run_twice(env_fns, inspect.getclosurevars(env_fns[0]).nonlocals["env_kwargs"])


def _ordered(observations: Any) -> Any:
    return OrderedDict(observations) if type(observations) is dict else observations


# These run in the workers.


def _has_attr(env: gymnasium.Env, name: str) -> bool:
    try:
        env.get_wrapper_attr(name)
    except AttributeError:
        return False
    return True


def _method(env: gymnasium.Env, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)
