"""adapt: a Gymnasium env around one with the old Gym's `reset` and `step`."""

import contextlib
import inspect
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from shmvec.compat.foreign import has_steps, refuse_dm_env, takes_keyword
from shmvec.compat.outputs import layers_of
from shmvec.engine import global_states, is_alone, restore_globals
from shmvec.spaces.inference import from_gym, space_of

_MISSING = object()
_GENERATORS = np.random.Generator, np.random.RandomState
_UNSEEDED = (
    "the seed has had no effect on the reset of a {}: it takes none, has no working seed(), and "
    "has not drawn from np.random or random. If its constructor takes a seed, give each env "
    "another there"
)
_NEW_KEY = (
    "{} was not in the first observation, from which adapt has inferred the space, so a vector env "
    "leaves it out. Have every observation hold it, and give adapt an observation_space with it"
)


def adapt(
    env: Any, *, observation_space: Space | None = None, action_space: Space | None = None
) -> gymnasium.Env:
    """Makes a Gymnasium env of one whose `reset` gives only an observation, and `step` four values.

    robosuite's, LIBERO's and the old Gym's envs are of that kind. The result works in any vector
    env. Reading or setting an attribute that Gymnasium does not define reaches `env`, through its
    wrappers too, and the attribute `original` is `env` itself. `render` calls the env's own, and
    gives it `render_mode`, or else "rgb_array", if it takes a `mode`. For Gymnasium's wrappers that
    render, set `render_mode` yourself.

    Args:
        env: The env to adapt.
        observation_space: By default the env's own, converted if it is the old Gym's. If it has
            none, `adapt` resets it once and infers a space with the widest bounds for each dtype.
            A key that an observation gains later is not in that space, and gets a warning.
        action_space: By default the env's own, or a Discrete of its `n`, or else a Box from the
            pair of bounds in its `action_spec`.

    A seed goes to the env's `seed()`, and to its `reset(seed=...)`. An env with neither, or
    with only the `seed()` of its base class that does nothing, has its generator `rng` or
    `np_random` seeded, and also the global `np.random` and `random`. Those two are also seeded for
    any env whose reset draws from them. Such envs need a process of their own. There is a warning
    if the seed seems to have had no effect. The `options` of a reset become keyword arguments of
    the env's `reset`.

    An episode is truncated if its last info has a true "TimeLimit.truncated" or, without that key,
    a "discount" of exactly 1, or if the env's `timestep` has reached its `horizon`. Any other end
    is a termination.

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
        metadata = metadata if isinstance(metadata, dict) else {}
        self.metadata = {"render_modes": list(metadata.get("render.modes", ()))} | metadata
        own = vars(self)  # bypasses __setattr__, which would overwrite the env's own spaces
        own["action_space"] = _given_or_own(env, "action_space", action_space)
        if self.action_space is None:
            own["action_space"] = _inferred_actions(env)
        own["observation_space"] = _given_or_own(env, "observation_space", observation_space)
        own["_is_inferred"] = self.observation_space is None
        own["_new_keys"] = set()  # the paths of those that a warning has named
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
        if keywords and _takes(env, "reset", "options"):
            keywords = {"options": options}
        result = env.reset(**keywords) if seed is None else _seeded_reset(env, seed, keywords)
        observation, info = result if self._has_info(result) else (result, {})
        return self._as_observation(observation), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Steps the env, and tells a time limit from a termination."""
        result = self.original.step(action)
        if len(result) == 5:  # as in Gym 0.26
            return self._as_observation(result[0]), *result[1:]
        observation, reward, done, info = result
        info = {} if info is None else info
        says_so = info.get("TimeLimit.truncated", np.array_equiv(info.get("discount", 0), 1))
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
        env = self.original
        if not (arguments or getattr(env, "render_mode", None)) and _takes(env, "render", "mode"):
            keywords.setdefault("mode", self.render_mode or "rgb_array")
        return env.render(*arguments, **keywords)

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
            return not result[1] or _takes(self.original, "reset", "seed")
        space = self.observation_space
        return not (isinstance(space, spaces.Tuple) and isinstance(space[-1], spaces.Dict))

    def _as_observation(self, observation: Any) -> Any:
        if not self._is_inferred:
            return observation
        for path in _keys_beyond(self.observation_space, observation, "observation"):
            if path not in self._new_keys:
                self._new_keys.add(path)
                warnings.warn(_NEW_KEY.format(path), stacklevel=3)
        return _as_arrays(observation)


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


def _keys_beyond(space: Any, observation: Any, path: str) -> Iterator[str]:
    """Yields the path of each key that the observation has and the space lacks."""
    if isinstance(space, spaces.Dict) and isinstance(observation, Mapping):
        for key, part in observation.items():
            if key not in space.spaces:
                yield f"{path}[{key!r}]"
            elif isinstance(part, Mapping | tuple):
                yield from _keys_beyond(space[key], part, f"{path}[{key!r}]")
    elif isinstance(space, spaces.Tuple) and isinstance(observation, tuple):
        for place, (inner, part) in enumerate(zip(space, observation, strict=False)):
            yield from _keys_beyond(inner, part, f"{path}[{place}]")


def _seeded_reset(env: Any, seed: int, keywords: dict[str, Any]) -> Any:
    """Resets the env so that the seed reaches whichever generators it uses."""
    method: Any = getattr(env, "seed", None)
    has_method, has_keyword = (
        callable(method) and not _does_nothing(env),
        _takes(env, "reset", "seed"),
    )
    if has_method or has_keyword:
        with _globals_seeded_if_used(seed):
            if has_method:
                with contextlib.suppress(*[NotImplementedError] * has_keyword):
                    method(seed)
            return env.reset(**keywords | ({"seed": seed} if has_keyword else {}))
    _seed_globals(seed if seed < 2**32 else np.random.SeedSequence(seed).generate_state(4), seed)
    has_generators, before = _seed_generators(env, seed), global_states()
    if callable(method):
        method(seed)
    result = env.reset(**keywords)
    if not has_generators and global_states() == before:
        warnings.warn(_UNSEEDED.format(type(env).__name__), stacklevel=3)
    return result


@contextlib.contextmanager
def _globals_seeded_if_used(seed: int) -> Iterator[None]:
    """Seeds the global generators, and afterwards puts back those that the block has not used.

    They get other states than `seed` itself gives, so that it shows if the block seeds them. In a
    process that the env has to itself, all stay seeded, since its steps may draw from them.
    """
    before = global_states()
    _seed_globals(np.random.SeedSequence(seed).generate_state(2), f"adapt {seed}")
    seeded = global_states()
    try:
        yield
    finally:
        now = global_states()
        if not is_alone():
            restore_globals({name: before[name] for name in before if now[name] == seeded[name]})


def _seed_globals(for_numpy: Any, for_python: Any) -> None:
    np.random.seed(for_numpy)
    random.seed(for_python)


def _does_nothing(env: Any) -> bool:
    """Whether the innermost `seed` is empty, or is the one that the old Gym's Env has."""
    methods = [method for layer in layers_of(env) if callable(method := getattr(layer, "seed", 0))]
    code = getattr(methods[-1], "__code__", None)
    return code is not None and (not code.co_names or methods[-1].__module__ == "gym.core")


def _seed_generators(env: Any, seed: int) -> bool:
    """Seeds the env's `rng` or `np_random`. Returns whether it has one.

    robosuite 1.5 shares its `rng` with its samplers, so a generator is seeded in place.
    """
    found = [getattr(each, name, None) for each in layers_of(env) for name in ("rng", "np_random")]
    generators = [each for each in found if isinstance(each, _GENERATORS)]
    for generator in generators:
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.set_state(np.random.get_state())
    return bool(generators)


def _takes(env: Any, method: str, name: str) -> bool:
    """Whether the method takes the keyword `name`. The old Gym's wrappers pass keywords inward."""
    for layer in layers_of(env):
        function = getattr(layer, method, None)
        if not (callable(function) and takes_keyword(function, name, or_any=True)):
            break
        if takes_keyword(function, name):
            return True
    return False


def _owner(env: Any, name: str) -> Any:
    """Returns the outermost wrapper that holds the attribute itself, rather than forwarding it."""
    for layer in layers_of(env):
        if inspect.getattr_static(layer, name, _MISSING) is not _MISSING:
            return layer
    return env


def _is_at_horizon(env: Any, done: Any) -> bool:
    """Whether the episode has ended at robosuite's time limit.

    LIBERO's `done` means success, so at the horizon only the robosuite env inside it is done.
    """
    for layer in layers_of(env):
        steps, horizon = getattr(layer, "timestep", None), getattr(layer, "horizon", None)
        if isinstance(steps, int | np.integer) and isinstance(horizon, int | np.integer):
            is_over = done or getattr(layer, "done", False) is True
            return bool(is_over and steps >= horizon and not getattr(layer, "ignore_done", False))
    return False
