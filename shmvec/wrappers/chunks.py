"""ActionChunk: several actions for each look at the env."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Env, Space
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector.utils import batch_space, iterate

from shmvec.spaces.inference import space_of

Observe = Callable[[Any, Any], Any]


class ActionChunk(gymnasium.Wrapper, RecordConstructorArgs):
    """Each step takes `k` actions, and runs them in turn until the episode ends.

    The actions are stacked as in a vector env of `k`. The step returns the sum of their rewards,
    and the observation, flags and info of the last that ran. Wrappers that count or limit single
    steps belong inside this one.

    Args:
        env: The env to wrap.
        k: The number of actions in a chunk.
        observe: Makes the observation as `observe(env, observation)`, after a reset and once for
            each chunk. Render a camera here, and it renders only when the policy looks.
        observation_space: The space of what `observe` returns. By default it is inferred from the
            first observation, so asking for it before any reset causes a reset without a seed.
    """

    def __init__(
        self,
        env: Env,
        k: int,
        observe: Observe | None = None,
        *,
        observation_space: Space | None = None,
    ) -> None:
        if isinstance(k, bool) or not isinstance(k, numbers.Integral) or k < 1:
            raise ValueError(f"k must be an integer from 1 up, not {k!r}")
        if not (observe is None or callable(observe)):
            raise TypeError(f"observe must be a function of (env, observation), not {observe!r}")
        RecordConstructorArgs.__init__(
            self, k=k, observe=observe, observation_space=observation_space, _disable_deepcopy=True
        )
        gymnasium.Wrapper.__init__(self, env)
        self.k: int = int(k)
        self._observe: Observe | None = observe
        self.action_space = batch_space(env.action_space, self.k)
        self._observation_space = observation_space

    @property
    def observation_space(self) -> Space:
        """The space of what `observe` returns, or without `observe` the env's own."""
        if self._observation_space is None and self._observe is not None:
            self.reset()
        given = self._observation_space
        return self.env.observation_space if given is None else given

    @observation_space.setter
    def observation_space(self, space: Space) -> None:
        self._observation_space = space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Resets the env, and observes it."""
        observation, info = self.env.reset(seed=seed, options=options)
        if self._observe is not None:
            observation = self._observe(self.env, observation)
            if self._observation_space is None:
                self._observation_space = space_of(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Runs a chunk. A chunk of the wrong length is a ValueError, and none of it runs."""
        actions = list(iterate(self.action_space, action))
        if len(actions) != self.k:
            raise ValueError(f"a chunk must have {self.k} actions, not {len(actions)}")
        observation, *rest = run_chunk(self.env.step, actions)
        if self._observe is not None:
            observation = self._observe(self.env, observation)
        return observation, *rest


def run_chunk(step: Callable[[Any], Any], actions: Iterable[Any]) -> tuple[Any, ...]:
    """Steps until the actions or the episode end. Returns the last result, rewards summed."""
    total: Any = np.float64(0)  # NumPy would round the sum of a float and a float32 to the latter
    for action in actions:
        observation, reward, terminated, truncated, info = step(action)
        total = total + reward
        if terminated or truncated:
            break
    return observation, total, terminated, truncated, info
