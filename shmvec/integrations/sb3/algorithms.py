"""Stable-Baselines3's on-policy algorithms, collecting with the engine's rollouts."""

import weakref
from functools import partial
from typing import Any

import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from shmvec.integrations.sb3.actor import actor_for
from shmvec.integrations.sb3.choosing import Chooser
from shmvec.integrations.sb3.vec_env import ShmVecEnv
from shmvec.integrations.sb3.wrappers import replay, seen_through

# These are kept outside the models, because `save` stores all that a model has.
_choosers = weakref.WeakKeyDictionary[Any, Chooser]()


class RolloutMixin:
    """Makes an on-policy algorithm collect on a `ShmVecEnv` without waiting for each step of all.

    It replaces only `collect_rollouts`. Put it first among the bases, as in
    `class TRPO(RolloutMixin, sb3_contrib.TRPO)`. Saved models load in the original class.

    - The buffer gets what the original loop would have stored for the same actions. A seeded run
      repeats bit for bit whatever the envs' timing, but draws other numbers than the original.
    - `VecNormalize`, `VecFrameStack`, `VecTransposeImage` and `VecMonitor` run at full speed. The
      statistics of observations are updated at the end of each rollout, except in the first.
    - Callbacks are called for each vector step, in order, once the envs have taken all steps of
      the rollout. So a change to the policy counts from the next rollout. If a callback stops the
      training, the envs and their wrappers stand at the rollout's end.

    It uses the original loop, and says why in one warning, for another wrapper or vector env, for a
    callback that touches the training envs on a step, and for a policy that has a distribution of
    its own, draws random numbers itself, keeps state or mixes the rows of a batch.

    A callback may also touch the envs although neither its code nor its first rollout showed that.
    Its call then raises `RuntimeError`, unless the step is the rollout's last.
    """

    _last_obs: Any

    def __init_subclass__(cls) -> None:
        if issubclass(cls, BaseAlgorithm) and not issubclass(cls, OnPolicyAlgorithm):
            raise TypeError(f"{cls.__name__} is not on-policy. Use it as it is, on a ShmVecEnv")
        if OnPolicyAlgorithm in cls.__mro__[: cls.__mro__.index(RolloutMixin)]:
            raise TypeError(f"RolloutMixin must come first among the bases of {cls.__name__}")
        super().__init_subclass__()

    def collect_rollouts(
        self: Any,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        *args: Any,
        **kwargs: Any,
    ) -> bool:
        """Fills the buffer with `n_rollout_steps` steps of each env. False if a callback stops."""
        loop = super().collect_rollouts  # type: ignore[misc]
        original = partial(loop, env, callback, rollout_buffer, n_rollout_steps, *args, **kwargs)
        chooser = _choosers.get(self) or _choosers.setdefault(self, Chooser())
        try:
            if reason := chooser.obstacle(self, loop, env, callback):
                chooser.tell(self, reason)
                return original()
            if chooser.needs_trial(env):
                return chooser.run_trial(self, env, callback, original)
            return _collect(self, env, callback, rollout_buffer, n_rollout_steps)
        except BaseException:
            if isinstance(env.unwrapped, ShmVecEnv):
                self._last_obs = None  # the envs are at unlike steps, so the next `learn` resets
            raise


class PPO(RolloutMixin, stable_baselines3.PPO):
    """Stable-Baselines3's `PPO`, with the same arguments, that collects as `RolloutMixin` says."""


class A2C(RolloutMixin, stable_baselines3.A2C):
    """Stable-Baselines3's `A2C`, with the same arguments, that collects as `RolloutMixin` says."""


def _collect(model: Any, env: Any, callback: BaseCallback, buffer: Any, steps: int) -> bool:
    """Runs the envs, and then tells the callback and the buffer of each vector step."""
    base, chooser = env.unwrapped, _choosers[model]
    model.policy.set_training_mode(False)
    buffer.reset()
    if model.use_sde:
        model.policy.reset_noise(env.num_envs)
    callback.on_rollout_start()
    with torch.no_grad():
        actor = actor_for(model, steps)
        rollout = base._rollout(seen_through(env, actor.act), steps)
        values, log_probs = (each.unbind() for each in actor.results(rollout.extras))
    actions, results = rollout.extras["actions"], replay(env, rollout)
    seen = {"self": model, "env": env, "callback": callback}  # the original loop's `locals()`
    seen |= {"rollout_buffer": buffer, "n_rollout_steps": steps}

    def on_touch(name: str) -> None:
        reason = chooser.note_touch(name)
        if ahead := steps - 1 - step:
            raise RuntimeError(
                f"{reason}. Its code did not show that, so the envs are already {ahead} steps "
                "further on. The model is unharmed, and its next learn() uses the original loop"
            )

    base._watcher = on_touch
    try:
        for step in range(steps):
            new_obs, rewards, dones, infos = next(results)
            model.num_timesteps += env.num_envs
            seen.update(
                n_steps=step,
                obs_tensor=obs_as_tensor(model._last_obs, model.device),
                actions=actions[step],
                clipped_actions=rollout.actions[step],
                values=values[step],
                log_probs=log_probs[step],
                new_obs=new_obs,
                rewards=rewards,
                dones=dones,
                infos=infos,
            )
            callback.update_locals(seen)
            if not callback.on_step():
                for rest in results:
                    new_obs, _, dones, _ = rest
                model._last_obs, model._last_episode_starts = new_obs, dones
                return False
            model._update_info_buffer(infos, dones)
            for row in dones.nonzero()[0].tolist():
                _bootstrap(model, rewards, row, infos[row])
            starts = model._last_episode_starts
            buffer.add(
                model._last_obs, actions[step], rewards, starts, values[step], log_probs[step]
            )
            model._last_obs, model._last_episode_starts = new_obs, dones
    finally:
        base._watcher = None
    with torch.no_grad():
        last_values = model.policy.predict_values(obs_as_tensor(new_obs, model.device))
    buffer.compute_returns_and_advantage(last_values=last_values, dones=dones)
    seen.update(n_steps=steps, values=last_values)
    if isinstance(model.action_space, spaces.Discrete):
        seen["actions"] = actions[-1][:, None]
    callback.update_locals(seen)
    callback.on_rollout_end()
    return True


def _bootstrap(model: Any, rewards: Any, row: int, info: dict[str, Any]) -> None:
    """At a time limit, adds the discounted value of the last observation to the reward."""
    if info.get("TimeLimit.truncated") and (last := info.get("terminal_observation")) is not None:
        with torch.no_grad():
            value = model.policy.predict_values(model.policy.obs_to_tensor(last)[0])
        rewards[row] += (model.gamma * value).item()
