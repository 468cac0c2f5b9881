"""A short `learn` of Stable-Baselines3, on envs that are late at random."""

import copy
import os
import time
from contextlib import closing
from functools import partial

import numpy as np
import torch
from envs import Sampler
from gymnasium import spaces
from stable_baselines3.common import callbacks, vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

ENVS, STEPS, ROLLOUTS = 4, 12, 3
TOTAL = ENVS * STEPS * ROLLOUTS
VECTOR, IMAGE = spaces.Box(-5, 3, (5,), np.float64), spaces.Box(0, 255, (36, 36, 3), np.uint8)
BOX = spaces.Box(np.float32([-0.5, 0]), np.float32([0.5, 2]))


class Late(Sampler):
    """It sleeps at random, reuses its observation's memory, and pays for the action it gets."""

    level = steps = 0

    def __init__(self, observations=VECTOR, actions=BOX):
        super().__init__(observations)
        self.action_space, self.buffer = copy.deepcopy(actions), observations.sample()

    def step(self, action):
        time.sleep(0.004 * (os.urandom(1)[0] < 40))
        observation, reward, *rest = super().step(action)
        if isinstance(observation, np.ndarray):
            self.buffer[...], observation = observation, self.buffer
        self.steps += 1
        return observation, reward + np.sum(action) + self.level, *rest


class Diary(callbacks.BaseCallback):
    """Notes all that a callback can see of the loop."""

    def __init__(self):
        super().__init__()
        self.steps, self.rollouts = [], []

    def _on_step(self):
        names = "n_steps obs_tensor actions clipped_actions values log_probs new_obs rewards dones"
        seen = {name: self.locals[name] for name in (*names.split(), "infos")}
        if normalizer := self.model.get_vec_normalize_env():
            seen["original"] = normalizer.get_original_obs(), normalizer.get_original_reward()
        self.steps.append(copy.deepcopy(seen | {"counts": (self.n_calls, self.num_timesteps)}))
        return True

    def _on_rollout_end(self):
        names = "observations actions rewards episode_starts values log_probs advantages returns"
        buffer = {name: getattr(self.model.rollout_buffer, name) for name in names.split()}
        last = {name: self.locals[name] for name in ("n_steps", "values", "dones", "actions")}
        self.rollouts.append(copy.deepcopy([buffer, last, list(self.model.ep_info_buffer)]))


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space, last=nn.Identity):
        super().__init__(space, 8)
        self.layers = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), last())

    def forward(self, observations):
        return self.layers(observations)


def normalized(envs):
    return vec_env.VecNormalize(envs, clip_obs=1.5)


def nudge(model):
    """Stands in for training, whose rounding would grow."""
    for parameter in model.policy.parameters():
        parameter.data += 0.02 * torch.linspace(-1, 1, parameter.numel()).view_as(parameter)


def hold_statistics(model):
    """After its first rollout, the oracle counts a rollout's observations at its end."""
    if not (normalizer := model.get_vec_normalize_env()) or not normalizer.norm_obs:
        return
    statistics = normalizer.obs_rms
    for each in statistics.values() if isinstance(statistics, dict) else [statistics]:
        for batch in vars(each).get("held", []):
            type(each).update(each, batch.astype(float))
        each.held = []
        each.update = each.held.append


def learn(algorithm, cls, make, wrap, policy, callback, actions=None, change=id, **settings):
    """With `actions`, the model takes those."""
    with closing(wrap(cls([make] * ENVS))) as envs:
        model = algorithm(policy, envs, n_steps=STEPS, seed=3, **settings)
        model.train = partial(nudge, model)
        change(model)
        if actions is not None:

            def forward(observations):
                chosen = torch.as_tensor(next(actions))
                is_flat = isinstance(model.action_space, spaces.Discrete)
                flat = chosen if is_flat else chosen.reshape(ENVS, -1)
                return chosen, *model.policy.evaluate_actions(observations, flat)[:2]

            model.policy.forward = forward
            model.train = lambda: (nudge(model), hold_statistics(model))
        return model.learn(TOTAL, callback)
