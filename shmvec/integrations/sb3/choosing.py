"""Decides for each of a model's rollouts whether the envs may run at their own pace."""

import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from shmvec.diagnostics.comparing import difference
from shmvec.integrations.sb3.callbacks import foresee
from shmvec.integrations.sb3.noise import NOISES
from shmvec.integrations.sb3.policies import treats_rows_alone, users_code
from shmvec.integrations.sb3.vec_env import ShmVecEnv
from shmvec.integrations.sb3.wrappers import VIEWS, learning_statistics, wrappers_of
from shmvec.spaces.tree import map_leaves

_STEPPING = "step", "step_async", "step_wait", "_take"
_REMEDY = "For full speed, move that to _on_rollout_end"


class Chooser:
    """One model's choices. It holds no reference to the model or its envs, so both can be freed.

    What is new first gets a *trial*: one rollout on Stable-Baselines3's own loop. There a
    `VecNormalize` finds its scale, users' callbacks are watched, and users' layers are checked.
    """

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, str | None] = {frozenset(): None}  # by the code on trial
        self._warmed = weakref.WeakSet[Any]()  # the statistics that have had a trial
        self._told: set[str] = set()
        self._learning: tuple[int, int] | None = None  # tells one call of `learn` from another
        self._callback_code: frozenset[Any] = frozenset()
        self._layers: frozenset[Hashable] = frozenset()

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
        if self._learning != (learning := (model.start_time, id(callback))):
            self._callback_code, reason = foresee(callback, env)
            if reason:
                return f"{reason}. {_REMEDY}"
            self._layers, self._learning = users_code(model.policy), learning
        return self._verdicts.get(self._callback_code) or self._verdicts.get(self._layers)

    def needs_trial(self, env: VecEnv) -> bool:
        return not (
            {self._callback_code, self._layers} <= self._verdicts.keys()
            and self._warmed.issuperset(learning_statistics(env))
        )

    def run_trial(self, model: Any, env: Any, callback: Any, collect: Callable[[], bool]) -> bool:
        """Runs `collect`, the original loop, and returns its result."""
        base, first = env.unwrapped, map_leaves(np.array, model._last_obs)
        uses: list[str] = []

        def watched_step() -> bool:
            seen = map_leaves(np.array, observations := callback.locals["new_obs"])
            base._watcher = uses.append
            try:
                return on_step()
            finally:
                base._watcher = None
                if difference(seen, map_leaves(np.asarray, observations), "new_obs"):
                    uses.append("new_obs")

        on_step, callback.on_step = callback.on_step, watched_step
        try:
            if not collect():
                return False
        finally:
            del callback.on_step
        self._verdicts.setdefault(self._callback_code, None)
        if uses:
            self.note_touch(uses[0])
        if self._layers not in self._verdicts:
            self._verdicts[self._layers] = (
                None
                if treats_rows_alone(model, first)
                else "its policy draws random numbers of its own, keeps state, or mixes rows"
            )
        self._warmed.update(learning_statistics(env))
        return True

    def note_touch(self, name: str) -> str:
        """Notes that a callback has used the envs, and so needs the original loop. Returns why."""
        reason = f"a callback has touched the envs on a step ({name}). {_REMEDY}"
        self._verdicts[self._callback_code] = reason
        return reason

    def tell(self, model: Any, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            name = type(model).__name__
            warnings.warn(f"{name} collects with its original, slower loop: {reason}", stacklevel=5)
