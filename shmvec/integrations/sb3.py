"""Stable-Baselines3's VecEnv on the engine, with DummyVecEnv's results."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec.engine.engine import Engine
from shmvec.engine.options import Settings, Workers
from shmvec.errors import needs_extra
from shmvec.fronts import conventions

with needs_extra("sb3"):
    from stable_baselines3.common.env_util import is_wrapped
    from stable_baselines3.common.vec_env.base_vec_env import (
        VecEnv,
        VecEnvIndices,
        VecEnvObs,
        VecEnvStepReturn,
    )
    from stable_baselines3.common.vec_env.patch_gym import _patch_env

__all__ = ["ShmVecEnv"]


class ShmVecEnv(VecEnv):
    """In place of SubprocVecEnv or DummyVecEnv. The keyword options are ShmVectorEnv's."""

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env]],
        start_method: str | None = None,
        *,
        num_workers: Workers = None,
        caller_steps: bool = False,
        step_timeout: float | None = None,
        reset_timeout: float | None = None,
        close_timeout: float = 5.0,
        max_restarts: int = 0,
    ) -> None:
        settings = Settings(
            num_workers=num_workers,
            caller_steps=caller_steps,
            context=start_method,
            step_timeout=step_timeout,
            reset_timeout=reset_timeout,
            close_timeout=close_timeout,
            max_restarts=max_restarts,
        )
        self._engine = engine = Engine([partial(_make, env_fn) for env_fn in env_fns], settings)
        with engine.closing_on_error():
            descriptions = engine.start()
            # As in SB3, the first env speaks for all. Every observation is checked against it.
            observation_space, action_space, metadata, _ = descriptions[0]
            self._lockstep = engine.attach_in_lockstep(
                observation_space, action_space, AutoresetMode.SAME_STEP, merge=False
            )
            super().__init__(engine.num_envs, observation_space, action_space)
        self.metadata = dict(metadata)
        self.closed = False

    @property
    def worker_pids(self) -> tuple[int, ...]:
        """For each env, the process that holds it."""
        return self._engine.worker_pids

    def reset(self) -> VecEnvObs:
        resets = {
            env: {"seed": seed, "options": options} if options else {"seed": seed}
            for env, (seed, options) in enumerate(zip(self._seeds, self._options, strict=True))
        }
        self._lockstep.send("reset", False, self._engine.send_resets, resets)
        observations, *_, self.reset_infos = self._lockstep.collect("reset", None)
        self._reset_seeds()
        self._reset_options()
        return _ordered(observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._lockstep.send_steps(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminations, truncations, infos = self._lockstep.collect(
            "step", None
        )
        dones = terminations | truncations
        for env, done in enumerate(dones.tolist()):
            if done:
                reset_info = self.reset_infos[env] = infos[env]
                info = infos[env] = reset_info.pop("final_info")
                info["TimeLimit.truncated"] = not terminations[env]
                info["terminal_observation"] = reset_info.pop("final_obs")
            else:
                infos[env]["TimeLimit.truncated"] = False
        return _ordered(observations), rewards.astype(np.float32), dones, infos

    def close(self) -> None:
        self._engine.close()
        self.closed = True

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(
                f"images need rgb_array, not render mode {self.render_mode}", stacklevel=2
            )
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._call(None, attr_name, _has_attr, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._call(indices, attr_name, conventions.get_attr, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        envs = self._envs(indices)
        self._call(envs, attr_name, setattr, attr_name, value)
        self._engine.remember_call(attr_name, envs)

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        return self._call(indices, method_name, _method, method_name, method_args, method_kwargs)

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None
    ) -> list[bool]:
        return self._call(indices, wrapper_class.__name__, is_wrapped, wrapper_class)

    def _envs(self, indices: Any) -> list[int]:
        envs = range(self._engine.num_envs)
        if indices is None:
            return list(envs)
        return [envs[i] for i in ([indices] if isinstance(indices, int | np.integer) else indices)]

    def _call(self, indices: Any, name: str, function: Callable[..., Any], *args: Any) -> list[Any]:
        envs = self._envs(indices)
        if len(set(envs)) < len(envs):
            return [self._call([env], name, function, *args)[0] for env in envs]
        calls = dict.fromkeys(envs, args)
        self._lockstep.send("call", False, self._engine.send_calls, repr(name), function, calls)
        self._lockstep.wait("call", None)
        return self._engine.take_results(envs)


def _ordered(observations: Any) -> Any:
    return OrderedDict(observations) if type(observations) is dict else observations


# These run in the workers.


def _make(env_fn: Callable[[], gymnasium.Env]) -> gymnasium.Env:
    return _patch_env(env_fn())


def _has_attr(env: gymnasium.Env, name: str) -> bool:
    try:
        env.get_wrapper_attr(name)
    except AttributeError:
        return False
    return True


def _method(env: gymnasium.Env, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)
