"""adapt: a Gymnasium env around one with the old Gym's `reset` and `step`."""

import inspect
import pickle
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from shmvec.fronts.foreign import has_steps, refuse_dm_env, takes_keyword
from shmvec.spaces.inference import from_gym, space_of

_MOST_LAYERS = 64
_MISSING = object()
_GENERATORS = np.random.Generator, np.random.RandomState
_UNSEEDED = (
    "the seed has had no effect on the reset of a {}: it takes none, has no seed(), and has not "
    "drawn from np.random or random. If its constructor takes a seed, give each env another there"
)


def adapt(
    env: Any, *, observation_space: Space | None = None, action_space: Space | None = None
) -> gymnasium.Env:
    """Makes a Gymnasium env of one whose `reset` gives only an observation, and `step` four values.

    robosuite's, LIBERO's and the old Gym's envs are of that kind. The result works in any vector
    env. Reading or setting an attribute that Gymnasium does not define reaches `env`, through its
    wrappers too, and the attribute `original` is `env` itself. `render` calls the env's own; for
    Gymnasium's wrappers that render, set `render_mode` yourself.

    Args:
        env: The env to adapt.
        observation_space: By default the env's own, converted if it is the old Gym's. If it has
            none, `adapt` resets it once and infers a space with the widest bounds for each dtype.
        action_space: By default the env's own, or a Discrete of its `n`, or else a Box from the
            pair of bounds in its `action_spec`.

    A seed goes to the env's `reset(seed=...)`, or else to its `seed()`. An env with neither has its
    generator `rng` or `np_random` seeded, and also the global `np.random` and `random`, so it needs
    a process of its own. There is a warning if the seed seems to have had no effect. The `options`
    of a reset become keyword arguments of the env's `reset`.

    An episode is truncated if its last info has a true "TimeLimit.truncated" or a positive
    "discount", or if the env's `timestep` has reached its `horizon`. Any other end is a
    termination.

    Raises `TypeError` if a space cannot be found, and for a `dm_env`, which needs Shimmy.
    """
    if not has_steps(env):
        raise TypeError(f"adapt needs an env, with reset() and step(), not {env!r}")
    refuse_dm_env(env)
    return AdaptedEnv(env, observation_space, action_space)


class AdaptedEnv(gymnasium.Env):
    """What `adapt` returns."""

    original: Any = None

    def __init__(self, env: Any, observation_space: Any, action_space: Any) -> None:
        self.original = env
        self.render_mode = getattr(env, "render_mode", None)
        metadata = getattr(env, "metadata", None)
        self.metadata = {"render_modes": []} | (metadata if isinstance(metadata, dict) else {})
        own = vars(self)  # bypasses __setattr__, which would overwrite the env's own spaces
        own["action_space"] = _given_or_own(env, "action_space", action_space)
        if self.action_space is None:
            own["action_space"] = _inferred_actions(env)
        own["observation_space"] = _given_or_own(env, "observation_space", observation_space)
        own["_is_inferred"] = self.observation_space is None
        if self._is_inferred:
            own["observation_space"] = space_of(self.reset()[0])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copying and pickling must not find the env's own hooks
            raise AttributeError(name)
        return getattr(_owner(self.original, name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in vars(self) or hasattr(type(self), name)
        if is_own:
            super().__setattr__(name, value)
        else:
            setattr(_owner(self.original, name), name, value)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Passes the seed on, and resets the env."""
        super().reset(seed=seed)
        env, keywords = self.original, dict(options or {})
        if keywords and _reset_takes(env, "options"):
            keywords = {"options": options}
        is_seeded = True
        if seed is not None and _reset_takes(env, "seed"):
            keywords["seed"] = seed
        elif seed is not None:
            is_seeded = _seed(env, seed)
        before = None if is_seeded else _global_states()
        result = env.reset(**keywords)
        if before and before == _global_states():
            warnings.warn(_UNSEEDED.format(type(env).__name__), stacklevel=2)
        observation, info = result if self._has_info(result) else (result, {})
        return self._as_observation(observation), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Steps the env, and tells a time limit from a termination."""
        result = self.original.step(action)
        if len(result) == 5:  # as in Gym 0.26
            return self._as_observation(result[0]), *result[1:]
        observation, reward, done, info = result
        info = {} if info is None else info
        says_so = info.get("TimeLimit.truncated") or np.all(info.get("discount", 0))
        truncated = bool(done and says_so) or _is_at_horizon(self.original, done)
        return (
            self._as_observation(observation),
            reward,
            bool(done) and not truncated,
            truncated,
            info,
        )

    def render(self, *arguments: Any, **keywords: Any) -> Any:
        """What the env's own `render` returns."""
        return self.original.render(*arguments, **keywords)

    def close(self) -> None:
        """Closes the env, if it has a `close`."""
        if callable(close := getattr(self.original, "close", None)):
            close()

    def __str__(self) -> str:
        return f"<adapted {type(self.original).__name__}>"

    def _has_info(self, result: Any) -> bool:
        """Whether a reset has returned (observation, info), and not an observation of that form."""
        if not (type(result) is tuple and len(result) == 2 and isinstance(result[1], dict)):
            return False
        if self._is_inferred:
            return not result[1] or _reset_takes(self.original, "seed")
        space = self.observation_space
        return not (isinstance(space, spaces.Tuple) and isinstance(space[-1], spaces.Dict))

    def _as_observation(self, observation: Any) -> Any:
        return _as_arrays(observation) if self._is_inferred else observation


def _given_or_own(env: Any, name: str, given: Any) -> Space | None:
    """Returns the given space, or else the env's own; None if the env has none that converts."""
    try:
        return from_gym(getattr(env, name, None) if given is None else given)
    except TypeError as error:
        if given is None:
            return None
        raise TypeError(f"{name}: {error}") from None


def _inferred_actions(env: Any) -> Space:
    if count := getattr(getattr(env, "action_space", None), "n", None):  # as in Crafter's own class
        return spaces.Discrete(count)
    bounds: Any = getattr(env, "action_spec", None)
    try:
        low, high = np.broadcast_arrays(*(bounds() if callable(bounds) else bounds))
        dtype: Any = np.result_type(low, high, np.float32).type
        return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)
    except (TypeError, ValueError):
        raise TypeError(
            f"the {type(env).__name__} has no action_space, and no action_spec that is a pair of "
            "bounds. Give adapt one as action_space="
        ) from None


def _as_arrays(observation: Any) -> Any:
    """Turns numbers and lists into arrays, since an inferred space has a Box for each of them."""
    if isinstance(observation, Mapping):
        return {key: _as_arrays(part) for key, part in observation.items()}
    if isinstance(observation, tuple):
        return tuple(map(_as_arrays, observation))
    return observation if isinstance(observation, str) else np.asarray(observation)


def _seed(env: Any, seed: int) -> bool:
    """Seeds an env whose `reset` takes no seed. Returns False if only global generators were found.

    robosuite 1.5 shares its `rng` with its samplers, so a generator is seeded in place.
    """
    if callable(method := getattr(env, "seed", None)):
        method(seed)
        return True
    np.random.seed(seed if seed < 2**32 else np.random.SeedSequence(seed).generate_state(4))
    random.seed(seed)
    found = [getattr(layer, name, None) for layer in _layers(env) for name in ("rng", "np_random")]
    generators = [each for each in found if isinstance(each, _GENERATORS)]
    for generator in generators:
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.set_state(np.random.get_state())
    return bool(generators)


def _global_states() -> tuple[Any, ...]:
    return pickle.dumps(np.random.get_state()), random.getstate()


def _reset_takes(env: Any, name: str) -> bool:
    """Whether `reset` takes the keyword `name`. The old Gym's wrappers pass any keyword inward."""
    for layer in _layers(env):
        reset = getattr(layer, "reset", None)
        if not (callable(reset) and takes_keyword(reset, name, or_any=True)):
            break
        if takes_keyword(reset, name):
            return True
    return False


def _owner(env: Any, name: str) -> Any:
    """Returns the outermost wrapper that holds the attribute itself, rather than forwarding it."""
    for layer in _layers(env):
        if inspect.getattr_static(layer, name, _MISSING) is not _MISSING:
            return layer
    return env


def _is_at_horizon(env: Any, done: Any) -> bool:
    """Whether the episode has ended at robosuite's time limit.

    LIBERO's `done` means success, so at the horizon only the robosuite env inside it is done.
    """
    for layer in _layers(env):
        steps, horizon = getattr(layer, "timestep", None), getattr(layer, "horizon", None)
        if isinstance(steps, int | np.integer) and isinstance(horizon, int | np.integer):
            is_over = done or getattr(layer, "done", False) is True
            return bool(is_over and steps >= horizon and not getattr(layer, "ignore_done", False))
    return False


def _layers(env: Any) -> Iterator[Any]:
    """Yields the env, and then each env that it wraps."""
    for _ in range(_MOST_LAYERS):
        yield env
        if (env := getattr(env, "env", None)) is None:
            return
