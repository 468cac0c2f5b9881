"""Decides for each of a model's rollouts whether the envs may run at their own pace."""

import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from shmvec.integrations.sb3.actor import treats_rows_alone
from shmvec.integrations.sb3.callbacks import foresee
from shmvec.integrations.sb3.noise import NOISES
from shmvec.integrations.sb3.vec_env import ShmVecEnv
from shmvec.integrations.sb3.wrappers import VIEWS, learning_statistics, wrappers_of
from shmvec.spaces.tree import map_leaves

_STANDARD = ("torch.nn.", "stable_baselines3.")  # the modules of layers that need no trial
_STEPPING = "step", "step_async", "step_wait", "_take"


class Chooser:
    """One model's choices. It holds no reference to the model or its envs, so both can be freed.

    What is new first gets a *trial*: one rollout on Stable-Baselines3's own loop. There a
    `VecNormalize` finds its scale, users' callbacks are watched, and users' layers are checked.
    """

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, str | None] = {frozenset(): None}  # by the code on trial
        self._warmed = weakref.WeakSet[Any]()  # the statistics that have had a trial
        self._told: set[str] = set()
        self._callback: Callable[[], Any] = lambda: None
        self._callback_code: frozenset[Any] = frozenset()
        self._layers: frozenset[type] = frozenset()

    def obstacle(self, model: Any, loop: Any, env: VecEnv, callback: BaseCallback) -> str | None:
        """Returns why the model needs `loop`, which is its own `collect_rollouts`, or None."""
        base = type(env.unwrapped)
        if loop.__func__ is not OnPolicyAlgorithm.collect_rollouts:
            return f"{loop.__qualname__} is not the loop that shmvec replaces"
        if any(getattr(base, name, None) is not getattr(ShmVecEnv, name) for name in _STEPPING):
            return f"its vector env is a {base.__name__}, and not a plain ShmVecEnv"
        for wrapper in wrappers_of(env):
            if type(wrapper) not in VIEWS:
                return f"shmvec does not know the wrapper {type(wrapper).__name__}"
        if type(getattr(model.policy, "action_dist", None)) not in NOISES:
            return "its policy has a distribution of its own"
        if self._callback() is not callback:  # this is a new call of `learn`
            self._callback_code, reason = foresee(callback, env)
            if reason:
                return reason
            classes = set(map(type, model.policy.modules()))
            self._layers = frozenset(c for c in classes if not c.__module__.startswith(_STANDARD))
            self._callback = weakref.ref(callback)
        return self._verdicts.get(self._callback_code) or self._verdicts.get(self._layers)

    def needs_trial(self, env: VecEnv) -> bool:
        return not (
            {self._callback_code, self._layers} <= self._verdicts.keys()
            and self._warmed.issuperset(learning_statistics(env))
        )

    def run_trial(self, model: Any, env: Any, steps: int, collect: Callable[[], bool]) -> bool:
        """Runs `collect`, the original loop, and returns its result."""
        base, first = env.unwrapped, map_leaves(np.array, model._last_obs)
        uses: list[tuple[str, int]] = []
        start, end = model.num_timesteps, model.num_timesteps + steps * env.num_envs
        base._watcher = lambda name: uses.append((name, model.num_timesteps))
        try:
            if not collect():
                return False
        finally:
            base._watcher = None
        # Between the first step and the last, the loop itself steps once at each count.
        during = [name for name, count in uses if start < count < end]
        touched = len(during) > steps - 1
        self._verdicts.setdefault(self._callback_code, None)
        if touched:
            self.note_touch(next((name for name in during if name != "step"), "step"))
        if self._layers not in self._verdicts:
            self._verdicts[self._layers] = (
                None
                if treats_rows_alone(model, first)
                else "its policy draws random numbers of its own, keeps state, or mixes rows"
            )
        self._warmed.update(learning_statistics(env))
        return True

    def note_touch(self, name: str, ahead: int = 0) -> str:
        """Notes that a callback has used the envs, which were `ahead` steps on. Returns why."""
        reason = f"a callback has touched the envs on a step ({name})"
        if ahead:
            reason += f". That was not foreseen, and they were {ahead} steps further on that once"
        self._verdicts[self._callback_code] = reason
        return reason

    def tell(self, model: Any, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            name = type(model).__name__
            warnings.warn(f"{name} collects with its original, slower loop: {reason}", stacklevel=4)
