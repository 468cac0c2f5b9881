"""Runs a Stable-Baselines3 policy on whichever envs are ready, with results that ignore timing.

A matrix product rounds differently for another number of rows. So the network always gets a row
for every env, each in its own place. The rows of envs that are not ready are stale, and their
results are dropped.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from shmvec.engine import Rows
from shmvec.integrations.sb3.noise import NOISES
from shmvec.spaces.tree import map_leaves

MOST_KEPT = 1024  # numbers for each step that the lean actor may keep


class PolicyActor:
    """Calls the policy's own `forward`, and only replaces its random numbers."""

    def __init__(self, model: Any, steps: int) -> None:
        self.policy, self.device, self.space = model.policy, model.device, model.action_space
        self.noise = NOISES[type(self.policy.action_dist)](model, steps)
        self.first = model._last_obs
        self.inputs = map_leaves(np.array, self.first)
        self.steps, self.envs = np.zeros(model.n_envs, np.int64), np.arange(model.n_envs)
        self.newcomers = model.n_envs  # the envs that have yet to get their first action

    def act(self, observations: Any, rows: Rows) -> np.ndarray:
        """Returns the actions for the envs, and keeps in `rows` what `results` will need."""
        ready: Any = slice(None) if len(rows) == len(self.envs) else rows.env_ids
        copy_rows(self.inputs, ready, observations, slice(None))
        if self.newcomers:  # the model already has these observations, as its wrappers gave them
            new = rows.env_ids[rows.steps == 0]
            copy_rows(self.inputs, new, self.first, new)
            self.newcomers -= len(new)
        self.steps[ready] = rows.steps
        kept = self.run(self.inputs, ready)
        rows.keep(**kept)
        actions = kept["actions"]
        if not isinstance(self.space, spaces.Box):
            return actions
        if self.policy.squash_output:
            return self.policy.unscale_action(actions)
        return np.minimum(np.maximum(actions, self.space.low), self.space.high)

    def run(self, inputs: Any, ready: Any) -> dict[str, np.ndarray]:
        """Runs the network on all rows, and returns its results for the rows `ready`."""
        distribution, method = self.noise.distribution, self.noise.method
        setattr(distribution, method, partial(self.noise.sample, (self.steps, self.envs)))
        try:
            results = self.policy(obs_as_tensor(inputs, self.device))
        finally:
            delattr(distribution, method)
        arrays = (each.cpu().numpy()[ready] for each in results)
        return dict(zip(("actions", "values", "log_probs"), arrays, strict=True))

    def results(self, kept: dict[str, np.ndarray]) -> tuple[Any, Any]:
        """Returns the rollout's values and log-probabilities, by step and env."""
        values, log_probs = kept["values"], kept["log_probs"]
        return obs_as_tensor(values, self.device), obs_as_tensor(log_probs, self.device)


class LeanActor(PolicyActor):
    """For the standard `forward`. On a step it runs only the layers that lead to the action.

    Building a distribution costs more than a small network does. So the values and the
    log-probabilities are computed at the end, for the whole rollout at once.
    """

    def __init__(self, model: Any, steps: int) -> None:
        super().__init__(model, steps)
        policy, space = self.policy, self.policy.observation_space
        self.layers = [*map(_as_function, (*policy.mlp_extractor.policy_net, policy.action_net))]
        is_flat = (
            _is_standard(policy, "extract_features")
            and type(policy.features_extractor) is FlattenExtractor
            and not any(map(_has_hooks, policy.features_extractor.modules()))
            and isinstance(space, spaces.Box)
            and len(space.shape) == 1
        )
        self.extract: Any = torch.Tensor.float if is_flat else policy.extract_features

    def run(self, inputs: Any, ready: Any) -> dict[str, np.ndarray]:
        features = self.extract(obs_as_tensor(inputs, self.device))
        outputs, for_critic = features if type(features) is tuple else (features, features)
        for layer in self.layers:
            outputs = layer(outputs)
        outputs = outputs.cpu().numpy()[ready]
        actions = self.noise.draw(outputs, (self.steps[ready], self.envs[ready]))
        return {
            "actions": actions.reshape(-1, *self.space.shape),
            "outputs": outputs,
            "features": for_critic.cpu().numpy()[ready],
        }

    def results(self, kept: dict[str, np.ndarray]) -> tuple[Any, Any]:
        shape = kept["actions"].shape[:2]
        actions, outputs, features = (
            torch.as_tensor(kept[name], device=self.device).flatten(0, 1)
            for name in ("actions", "outputs", "features")
        )
        values = self.policy.value_net(self.policy.mlp_extractor.value_net(features))
        if not isinstance(self.space, spaces.Discrete):
            actions = actions.reshape(len(actions), -1)
        log_probs = self.noise.log_probs(outputs, actions)
        return values.unflatten(0, shape), log_probs.unflatten(0, shape)


def actor_for(model: Any, steps: int) -> PolicyActor:
    policy = model.policy
    is_lean = (
        _is_standard(policy, "forward", "_get_action_dist_from_latent")
        and type(extractor := policy.mlp_extractor) is MlpExtractor
        and type(extractor.policy_net) is nn.Sequential
        and not any(map(_has_hooks, (policy, extractor, extractor.policy_net)))
        and not model.use_sde
        and policy.features_dim + spaces.flatdim(model.action_space) <= MOST_KEPT
    )
    return (LeanActor if is_lean else PolicyActor)(model, steps)


def _is_standard(policy: Any, *methods: str) -> bool:
    return all(
        getattr(getattr(policy, name), "__func__", None) is getattr(ActorCriticPolicy, name)
        for name in methods
    )


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _as_function(layer: nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    """Calling a module takes longer than a small layer's arithmetic, so this skips the call."""
    if _has_hooks(layer):
        return layer
    if type(layer) is nn.Linear:
        return partial(nn.functional.linear, weight=layer.weight, bias=layer.bias)
    return layer.forward


def copy_rows(target: Any, target_rows: Any, source: Any, source_rows: Any) -> None:
    if isinstance(target, dict):
        for key in target:
            target[key][target_rows] = source[key][source_rows]
    else:
        target[target_rows] = source[source_rows]
