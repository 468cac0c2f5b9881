"""Gymnasium's rules for a vector env's arguments, spaces and attributes, shared by the fronts."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Env, Space
from gymnasium.spaces import Box
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from shmvec.engine import Description, Reset, Rows
from shmvec.spaces.tensors import without_tensors

Policy = Callable[[Any, Rows], Any]
ObservationMode = str | tuple[Space, Space]
ResetOptions = dict[str, Any] | Sequence[dict[str, Any] | None] | None


def autoreset_mode(mode: str | AutoresetMode) -> AutoresetMode:
    """The AutoresetMode for a member, or for a name such as "SameStep" or "same_step"."""
    for member in AutoresetMode:
        if mode is member or str(mode).replace("_", "").lower() == member.value.lower():
            return member
    raise ValueError(f"autoreset_mode must be one of {[m.value for m in AutoresetMode]}: {mode!r}")


def observation_mode(mode: Any) -> ObservationMode:
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, Space) for space in mode):
            raise TypeError(f"a tuple for observation_mode must hold two spaces: {mode!r}")
        return mode
    if isinstance(mode, str) and mode.lower() in ("same", "different"):
        return mode.lower()
    raise ValueError(
        f'observation_mode must be "same", "different" or (batched space, single space): {mode!r}'
    )


def observation_spaces(
    envs: Sequence[Description], mode: ObservationMode, sizes: list[int] | None = None
) -> tuple[Space, Space]:
    """The observation space of a batch, and that of one row. Batched envs have `sizes`."""
    spaces, sizes = [env.observation_space for env in envs], sizes or [1] * len(envs)
    if mode == "same":
        single = common_space(spaces, "observation", '; observation_mode="different" allows that')
        return batch_space(single, sum(sizes)), single
    single = mode[1] if isinstance(mode, tuple) else spaces[0]
    _check_all(spaces, single, is_space_dtype_shape_equiv, "observation", " in shape or dtype")
    by_row = [space for space, size in zip(spaces, sizes, strict=True) for _ in range(size)]
    return mode if isinstance(mode, tuple) else (batch_differing_spaces(by_row), single)


def single_spaces(envs: Sequence[Description]) -> tuple[Space, Space]:
    """The observation space and the action space, which all envs must share."""
    return common_space([env.observation_space for env in envs], "observation"), action_space(envs)


def action_space(envs: Sequence[Description]) -> Space:
    return common_space([env.action_space for env in envs], "action")


def common_space(spaces: Sequence[Space], what: str, advice: str = "") -> Space:
    _check_all(spaces, spaces[0], operator.eq, what, advice)
    return spaces[0]


def _check_all(
    spaces: Sequence[Space], expected: Space, alike: Callable[..., bool], what: str, ending: str
) -> None:
    for env, space in enumerate(spaces):
        if space is not expected and not alike(expected, space):
            raise RuntimeError(f"env {env}: {what} space {space} differs from {expected}{ending}")


def seeds(seed: Any, envs: Sequence[int]) -> list[Any]:
    """One seed for each of `envs`.

    `seed` is None, a sequence with each env's seed, or an integer, which gives env i `seed + i`.
    """
    count = len(envs)
    if seed is None:
        return [None] * count
    if np.ndim(seed) == 0:
        if not hasattr(seed, "__index__"):
            raise TypeError(f"seed must be None, an integer or one for each env, not {seed!r}")
        return [operator.index(seed) + env for env in envs]
    if len(seed) != count:
        raise ValueError(f"got {len(seed)} seeds for {count} envs")
    return list(seed)


def resets(seeds: list[Any], options: Any) -> list[Reset]:
    """A Reset for each seed. `options` is one value for all envs, or a list with one for each."""
    if not isinstance(options, list | tuple | np.ndarray):
        return [Reset(seed, {"options": options}) for seed in seeds]
    if len(options) != len(seeds):
        raise ValueError(f"got {len(options)} options for {len(seeds)} envs")
    for row, each in enumerate(options):
        if not (each is None or isinstance(each, Mapping)):
            raise TypeError(f"options[{row}] must be a dict or None, not {each!r}")
        if each and "reset_mask" in each:
            raise ValueError(f"options[{row}] has a reset_mask, which only a dict for all may have")
    return [Reset(seed, {"options": each}) for seed, each in zip(seeds, options, strict=True)]


def split_reset_mask(options: Any, count: int) -> tuple[np.ndarray, Any]:
    """Returns a mask of the envs to reset, and the options without their "reset_mask"."""
    if not isinstance(options, Mapping) or "reset_mask" not in options:
        return np.ones(count, bool), options
    options = dict(options)
    mask = options.pop("reset_mask")
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"reset_mask must be a NumPy array, not a {type(mask).__name__}")
    if mask.shape != (count,):
        raise ValueError(f"reset_mask has shape {mask.shape}, expected ({count},)")
    if mask.dtype != bool:
        raise TypeError(f"reset_mask has dtype {mask.dtype}, expected bool")
    if not mask.any():
        raise ValueError("reset_mask selects no env")
    return mask, options


def check_call(caller: str, name: str, function: Any, *arguments: str) -> None:
    """Raises TypeError unless the user's function can be called with that many arguments."""
    code = function.__code__ if inspect.isfunction(function) else None
    if code and code.co_argcount == len(arguments) and not code.co_kwonlyargcount:
        return  # every rollout comes here, and reading a whole signature is slow
    try:
        with contextlib.suppress(ValueError):  # some compiled functions have no signature
            inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise TypeError(f"{caller} calls {name}({', '.join(arguments)}), but: {error}") from None


def with_rows(policy: Callable[..., Any]) -> Policy:
    """Returns the policy as `policy(observations, rows)`, where it may also take no rows.

    It gets the rows if its second parameter is required, or if it has a later one named `rows`. So
    `policy(observations, training=False)` keeps its default. A torch module goes by its `forward`.
    """
    with contextlib.suppress(ValueError):  # some compiled functions have no signature
        parameters = inspect.signature(policy).parameters
        if list(parameters) == ["args", "kwargs"] and hasattr(policy, "forward"):
            parameters = inspect.signature(policy.forward).parameters
        for second in list(parameters.values())[1:2]:
            if second.default is second.empty and second.kind < second.VAR_POSITIONAL:
                return policy
        if "rows" in list(parameters)[1:]:
            return functools.partial(_rows_by_keyword, policy)
    return functools.partial(_without_rows, policy)


def _rows_by_keyword(policy: Callable[..., Any], observations: Any, rows: Rows) -> Any:
    return policy(observations, rows=rows)


def _without_rows(policy: Callable[..., Any], observations: Any, rows: Rows) -> Any:
    return policy(observations)


def policy_actions(result: Any) -> Any:
    if type(result) is tuple and len(result) == 2 and result[1] is None:
        raise ValueError("the policy returned (actions, None), as predict() does: return its [0]")
    return without_tensors(result)


def check_callable_name(name: str) -> None:
    if name in ("reset", "step", "close"):
        raise ValueError(f"calling {name!r} by name would bypass shmvec; use its own {name}()")


# The functions below run in the workers.


def call(env: Env, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    attribute = env.get_wrapper_attr(name)
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def get_attr(env: Env, name: str) -> Any:
    return env.get_wrapper_attr(name)


def set_attr(env: Env, name: str, value: Any) -> None:
    env.set_wrapper_attr(name, value)


def reward_space(env: Env, shape: Any) -> Space:
    """The vector env's `reward_space`, which MO-Gymnasium's wrappers read.

    The env's own space is only used if it has the given shape, since the env's wrappers may have
    changed the reward. Otherwise the space is an unbounded Box.
    """
    unbounded = Box(-np.inf, np.inf, np.empty(shape).shape)
    own = getattr(env.unwrapped, "reward_space", None)
    return own if isinstance(own, Space) and own.shape == unbounded.shape else unbounded
