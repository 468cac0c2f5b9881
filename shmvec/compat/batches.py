"""Lets a worker step one of Gymnasium's vector envs as a batched env."""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from shmvec.compat.foreign import single_agent
from shmvec.engine import BatchedEnv, Batching
from shmvec.errors import ResultError
from shmvec.spaces.tensors import without_tensors

# Every vector env has these, and a row's value is the batch's unless the batch knows better.
_SHARED = "metadata", "np_random", "np_random_seed", "render_mode", "spec"


def single_or_batch(made: Any, index: int) -> Any:
    """The `adapt` of a Builder that takes Gymnasium's single envs and its vector envs."""
    return VectorBatch(made) if isinstance(made, VectorEnv) else single_agent(made)


class VectorBatch(BatchedEnv):
    """Tensors in its results become NumPy arrays here, so the caller needs no torch or JAX."""

    def __init__(self, batch: VectorEnv) -> None:
        super().__init__(batch)
        self.observation_space = batch.single_observation_space
        self.action_space = batch.single_action_space
        self._inner: Any = batch.unwrapped
        # The attribute comes first, because several vector envs write into their class's metadata.
        mode = getattr(self._inner, "autoreset_mode", None)
        mode = AutoresetMode(mode or (self.metadata or {}).get("autoreset_mode", "NextStep"))
        name = type(self._inner).__name__
        self.batching = Batching(name, batch.num_envs, mode, _takes_mask(self._inner))
        self._is_new = True

    def reset(
        self, seed: Any = None, options: Any = None, mask: Any = None, seeds: Any = None
    ) -> Any:
        """`seeds` has one for each row, and replaces `seed`."""
        if mask is not None:
            if self._is_new:
                raise ResultError(
                    f"this {self.batching.name} is new or has been restarted, so all of its "
                    f"{self.batching.rows} rows must be reset together"
                )
            options = {**options, "reset_mask": mask.copy()}
        if seeds is not None:  # Gymnasium's own classes take a list, and ALE's takes an array
            is_array = None not in seeds and not hasattr(self._inner, "call")
            seed = np.array(seeds) if is_array else seeds
        result = without_tensors(self.batch.reset(seed=seed, options=options))
        self._is_new = False
        return result

    def step(self, actions: Any) -> Any:
        result = without_tensors(self.batch.step(actions))
        if self.batching.autoreset is AutoresetMode.SAME_STEP and "final_obs" in result[-1]:
            *_, terminations, truncations, info = result
            if getattr(finals := info["final_obs"], "dtype", None) != np.dtype(object):
                ended = np.logical_or(terminations, truncations).ravel()
                info.update(self._final_observations(finals, ended))
        return result

    def with_endings(self, info: dict[str, Any], observations: Any) -> dict[str, Any]:
        ended = np.ones(self.batching.rows, bool)
        finals = self._final_observations(observations, ended)
        return {**finals, "final_info": {}, "_final_info": ended, **info}

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        rows = self.batching.rows
        if name == "render" and not (args or kwargs):
            frames = self.batch.render()
            is_one_frame = isinstance(frames, np.ndarray) and frames.ndim < 4
            frames = [None] * rows if frames is None else frames
            return self.by_row(name, None if is_one_frame else frames, rows)
        if wrapper := self._wrapper_with(name):
            found = getattr(wrapper, name)
            return [found(*args, **kwargs) if callable(found) else found] * rows
        if name in _SHARED and not hasattr(self._inner, "call"):
            return [getattr(self.batch, name)] * rows
        return self.by_row("call", self._method("call", name)(name, *args, **kwargs), rows)

    def set_attr(self, name: str, values: Any) -> None:
        if not (wrapper := self._wrapper_with(name)):
            self._method("set_attr", name)(name, values)
        elif isinstance(values, list | tuple):
            raise ValueError(f"{type(wrapper).__name__} has one {name!r} for all of its rows")
        else:
            setattr(wrapper, name, values)

    def _wrapper_with(self, name: str) -> Any:
        """The outermost vector wrapper that has added this attribute, or None."""
        layer = self.batch
        while isinstance(layer, VectorWrapper) and not hasattr(VectorWrapper, name):
            if name in vars(layer) or hasattr(type(layer), name):
                return layer
            layer = layer.env
        return None

    def _method(self, method: str, name: str) -> Any:
        """Gymnasium's vector wrappers do not hand these methods on, though a user's may."""
        if not (found := getattr(self.batch, method, None) or getattr(self._inner, method, None)):
            raise AttributeError(
                f"a {self.batching.name} has no {method}(), so its rows have no {name!r} of their "
                "own. apply(function) runs a function on each whole batch"
            )
        return found

    def _final_observations(self, observations: Any, ended: np.ndarray) -> dict[str, Any]:
        """Gymnasium's form of them: an array of objects, and its mask. ALE gives a whole batch."""
        rows = observations
        if not isinstance(observations, np.ndarray | list):
            rows = list(iterate(self.batch.observation_space, observations))
        finals = np.full(len(ended), None)
        for row in np.flatnonzero(ended):
            finals[row] = rows[row]
        return {"final_obs": finals, "_final_obs": ended}


def _takes_mask(batch: Any) -> bool:
    """Whether the batch obeys `options["reset_mask"]`.

    Gymnasium has no way to ask, and its NumPy and JAX envs silently reset all rows. So unless the
    batch says, this looks for that key in its methods and in the functions that they call.
    """
    if (said := getattr(batch, "supports_reset_mask", None)) is not None:
        return bool(said)
    members = (each for cls in type(batch).__mro__ for each in vars(cls).values())
    methods = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    methods = list(filter(inspect.isfunction, methods))
    called = [each.__globals__.get(name) for each in methods for name in each.__code__.co_names]
    functions = filter(inspect.isfunction, methods + called)
    return any("reset_mask" in _texts_in(each.__code__) for each in functions)


def _texts_in(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _texts_in(constant)
        elif isinstance(constant, str):
            yield constant
