"""Tianshou's BaseVectorEnv on the engine, with DummyVectorEnv's results."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Tuple
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode

from shmvec.compat import foreign
from shmvec.compat.building import Builder
from shmvec.engine import (
    Batch,
    Call,
    Description,
    Engine,
    Options,
    Reset,
    Setup,
    check_count,
    check_seconds,
    chosen_rows,
)
from shmvec.errors import needs_extra
from shmvec.fronts import conventions
from shmvec.fronts.front import Front, closing_on_error
from shmvec.spaces.inference import ANYTHING
from shmvec.spaces.tensors import without_tensors
from shmvec.spaces.tree import ARRAY_SPACES

with needs_extra("tianshou"):
    from tianshou.env import BaseVectorEnv

__all__ = ["ShmvecVectorEnv"]

_REWARD = "shmvec.reward"  # the info key under which a reward that is no float travels
_NO_COLUMN = Box(0, 1, (0,), np.uint8)


class ShmvecVectorEnv(Front, BaseVectorEnv):
    """Replaces Tianshou's `SubprocVectorEnv` or `ShmemVectorEnv`, with `DummyVectorEnv`'s results.

    As in Tianshou, no env resets by itself, and observations and rewards arrive as the env gave
    them, whatever its spaces say. Arrays take the fastest path if they fit a Box that all envs
    share. In every method, `id` is an env's number, a sequence of them, or None for all.

    Args:
        env_fns: For each env, a function that makes it.
        wait_num: `step` returns once this many envs have a result. By default it waits for all.
        timeout: Seconds after which `step` returns with fewer results, though never with none.
        **options: `ShmVectorEnv`'s `context`, `num_workers`, `caller_steps`, timeouts,
            `max_restarts` and `max_concurrency`.

    These things differ from Tianshou's classes:

    - An env's exception keeps its type. A call that waits for all envs then returns no other
      result.
    - Stepping an env that is still stepping, or a negative or repeated id, is a `ValueError`.
    - With `max_restarts`, a failed step is truncated, with reward 0 and `info["restarted"]`.
    - There is no `workers`. Use `apply`, `stats` and `worker_pids`, as on `ShmVectorEnv`.
    """

    __getattribute__ = object.__getattribute__  # Tianshou's own would slow down every access

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        wait_num: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        self.env_fns = list(env_fns)
        self.env_num = len(self.env_fns)
        self.wait_num, self.timeout = wait_num or self.env_num, timeout
        if wait_num:
            check_count("wait_num", wait_num, 1, " or None")
        if self.wait_num > self.env_num:
            raise ValueError(f"wait_num is {wait_num}, but there are {self.env_num} envs")
        if timeout is not None:
            check_seconds("timeout", timeout, zero=False)
        self.is_async = self.wait_num != self.env_num or timeout is not None
        for name in ("share_memory", "reward_shape"):  # neither is needed here
            options.pop(name, None)
        for name in options.keys() - (vars(Options()).keys() - {"reset_ahead"}):
            raise TypeError(f"ShmvecVectorEnv has no option {name!r}")
        self._engine = Engine(self.env_fns, Options(**options), Builder(_Carrier), self._set_up)
        self.is_closed = False
        if not self._has_column:
            with closing_on_error(self):
                self._call(None, Call("the space", _Carrier.drop_column, (), _Carrier))

    @property
    def action_space(self) -> list[Space]:
        """A copy of each env's action space, which `seed` seeds. Collectors sample from it."""
        return list(self._action_spaces)

    def __getattr__(self, name: str) -> Any:
        if name in ("observation_space", "metadata", "reward_range", "spec"):
            return self.get_env_attr(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @property
    def waiting_id(self) -> list[int]:  # type: ignore[override, unused-ignore]
        """The envs that have a step whose result is still to be returned."""
        return self._engine.find("pending")

    @property
    def ready_id(self) -> list[int]:  # type: ignore[override, unused-ignore]
        """The envs that can take an action."""
        return sorted({*range(self.env_num)}.difference(self.waiting_id))

    def reset(self, env_id: Any = None, **keywords: Any) -> tuple[np.ndarray, np.ndarray]:
        """Gives each of these envs `reset(**keywords)`, and returns their observations and infos.

        The result of a step that one of them has not yet returned is dropped.
        """
        envs = chosen_rows(env_id, self.env_num)
        self._engine.cancel(envs)
        return self._reset(dict.fromkeys(envs, Reset(keywords.pop("seed", None), keywords)))

    def step(self, action: Any, id: Any = None) -> Batch:
        """Steps the envs `id`. Returns observations, rewards, terminations, truncations and infos.

        With `wait_num` or `timeout`, these are of whichever envs are ready, and `action` may be
        None to only wait. Each info has its env as "env_id".
        """
        engine, envs = self._engine, chosen_rows(id, self.env_num)
        if action is not None:
            engine.step(self._as_batch(action), envs)
        elif not self.is_async:
            raise ValueError("step() needs actions, unless there is a wait_num or a timeout")
        if self.is_async:
            batch = engine.take(envs := self._await_some())
        else:
            with self._dropping_on_error(envs):
                engine.wait(envs)
                batch = engine.take(envs)
        observations, rewards, terminations, truncations, infos, _ = batch
        for env, info in zip(envs, infos, strict=True):
            info["env_id"] = env
        if any(_REWARD in info for info in infos):
            each = [info.pop(_REWARD, reward) for info, reward in zip(infos, rewards, strict=True)]
            rewards = np.stack(np.broadcast_arrays(*each))  # a step that was lost has a plain zero
        return _unpacked(observations), rewards, terminations, truncations, _objects(infos)

    def seed(self, seed: Any = None) -> list[Any]:
        """Calls each env's `seed`, or resets an env that has none. Env i gets `seed + i`."""
        seeds = conventions.seeds(seed, range(self.env_num))
        for space, each in zip(self._action_spaces, seeds, strict=True):
            if space is not None:
                space.seed(None if each is None else int(each))
        answers = self._call(None, Call("seed", _Carrier.seed, (seeds,)))
        self._reset({env: Reset(seeds[env], {}) for env, each in enumerate(answers) if not each})
        return [each[0] if each else [seeds[env]] for env, each in enumerate(answers)]

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        """Returns each env's attribute from the outermost wrapper that has it, or None."""
        return list(self._call(id, Call(key, _Carrier.attribute, (key,))))

    def set_env_attr(self, key: str, value: Any, id: Any = None) -> None:
        """Sets the attribute on each env's `unwrapped`, and again after a restart."""
        self._call(id, Call(key, _Carrier.set_attribute, (key, value), replay_key=key))

    def render(self, **keywords: Any) -> list[Any]:
        """Calls each env's `render(**keywords)`, and returns the results."""
        return list(self._call(None, Call("render", _Carrier.render, (keywords,))))

    def _end(self, timeout: float | None) -> None:
        self.is_closed = True
        super()._end(timeout)

    def _set_up(self, descriptions: list[Description]) -> Setup:
        self._action_spaces = [copy.deepcopy(each.action_space) for each in descriptions]
        first = self._action_spaces[0]
        are_arrays = isinstance(first, ARRAY_SPACES) and all(
            is_space_dtype_shape_equiv(first, each) for each in self._action_spaces
        )
        self._as_batch = without_tensors if are_arrays else _by_row
        column = descriptions[0].observation_space
        self._has_column = all(each.observation_space == column for each in descriptions)
        observations = Tuple((column if self._has_column else _NO_COLUMN, ANYTHING))
        spaces = observations, first if are_arrays else ANYTHING
        return Setup(
            *spaces, AutoresetMode.DISABLED, merge_infos=False, may_not_render=True, steps_on=True
        )

    def _reset(self, resets: dict[int, Reset]) -> tuple[np.ndarray, np.ndarray]:
        self._engine.send(resets)
        with self._dropping_on_error(envs := list(resets)):
            self._engine.wait(envs)
            observations, *_, infos, _ = self._engine.take(envs)
        return _unpacked(observations), _objects(infos)

    def _await_some(self) -> list[int]:
        if not self._engine.find("pending", 1):
            raise RuntimeError("step() would wait forever: no env has been sent an action")
        if not self._engine.wait(self.wait_num, self.timeout):
            self._engine.wait(1)
        return self._engine.find("ready")

    @contextlib.contextmanager
    def _dropping_on_error(self, envs: list[int]) -> Iterator[None]:
        """Drops the results of `envs` if the block raises, so that the call fails as a whole."""
        try:
            yield
        except BaseException:
            if not self.is_closed:
                self._engine.cancel(envs)
            raise


class _Carrier:
    """Wraps an env in its worker, so that any observation fits the engine's fixed space.

    An array of exactly the Box's shape and dtype is sent as `(array, ())`, through shared memory.
    Anything else, such as a dict with an action mask, is sent as `(blank array, (observation,))`.
    """

    metadata = render_mode = None

    def __init__(self, env: Any, index: int) -> None:
        foreign.check_spaces(env, are_optional=True)
        self._env, self._index = env, index
        self.action_space = getattr(env, "action_space", None)
        space: Any = getattr(env, "observation_space", None)
        space = space if isinstance(space, Box) else _NO_COLUMN
        self.observation_space = Box(0, 1, space.shape, space.dtype)  # the bounds are not used
        self._blank = np.zeros(space.shape, space.dtype)

    def drop_column(self) -> None:
        """Sends every observation as an object, for when the envs' Boxes differ."""
        self._blank = np.zeros(0, np.uint8)

    def reset(self, seed: int | None, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        result = self._env.reset(**keywords, **({} if seed is None else {"seed": seed}))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            return result  # for the engine to refuse
        return self._packed(result[0]), result[1]

    def step(self, action: Any) -> Any:
        if len(result := self._env.step(action)) != 5:
            return result
        observation, reward, terminated, truncated, info = result
        if not isinstance(reward, float):
            reward, info = 0.0, {**info, _REWARD: reward}
        return self._packed(observation), reward, terminated, truncated, info

    def seed(self, seeds: list[Any]) -> tuple[Any, ...]:
        """Calls the env's `seed`, and returns `(result,)`, or `()` if there is no such method."""
        with contextlib.suppress(NotImplementedError):
            if callable(method := getattr(self._env, "seed", None)):
                return (method(seeds[self._index]),)
        return ()

    def attribute(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return self._env.get_wrapper_attr(name)
        return getattr(self._env, name, None)

    def set_attribute(self, name: str, value: Any) -> None:
        setattr(getattr(self._env, "unwrapped", self._env), name, value)

    def render(self, keywords: dict[str, Any]) -> Any:
        return self._env.render(**keywords)

    def close(self) -> None:
        self._env.close()

    def _packed(self, observation: Any) -> tuple[Any, ...]:
        blank = self._blank
        fits = type(observation) is np.ndarray and observation.dtype == blank.dtype
        return (
            (observation, ())
            if fits and observation.shape == blank.shape
            else (blank, (observation,))
        )


def _unpacked(batch: tuple[np.ndarray, tuple[Any, ...]]) -> np.ndarray:
    """Returns the observations that `_Carrier` sent: stacked if possible, and else as objects."""
    column, others = batch
    if not any(others):
        return column
    rows = [other[0] if other else row for row, other in zip(column, others, strict=True)]
    with contextlib.suppress(ValueError):
        return np.stack(rows)
    return _objects(rows)


def _objects(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def _by_row(actions: Any) -> list[Any]:
    return [actions[row] for row in range(len(actions))]
