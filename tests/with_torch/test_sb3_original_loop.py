"""What a rollout would get wrong is left to Stable-Baselines3's own loop."""

import random
from contextlib import closing

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
import torch
from sb3_learning import Diary, Extractor, Late, learn
from stable_baselines3.common import distributions, vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from support import assert_same
from torch import nn

from shmvec.integrations import sb3

pytestmark = [
    pytest.mark.filterwarnings("error:.*slower loop"),
    pytest.mark.usefixtures("one_thread"),
]


class Centred(nn.Module):
    def forward(self, batch):
        return batch - batch.mean(0)


class Greedy(nn.Module):
    def forward(self, batch):
        return batch * (random.random() < 2)


class Rarely(nn.Module):
    def __init__(self):
        super().__init__()
        self.draw = np.random.default_rng(0).random

    def forward(self, batch):
        return batch + (self.draw() < 0.05)


def add_hook(model):
    model.policy.features_extractor.register_forward_hook(lambda *given: Centred()(given[2]))


def replace_forward(model):
    forward = model.policy.forward
    model.policy.forward = lambda batch: forward(batch + torch.randn_like(batch))


class Squashed(ActorCriticPolicy):
    def _build(self, schedule):
        self.action_dist = distributions.SquashedDiagGaussianDistribution(2)
        super()._build(schedule)


def ending_in(layer):
    kwargs = {"features_extractor_class": Extractor, "features_extractor_kwargs": {"last": layer}}
    return {"policy_kwargs": kwargs}


@pytest.mark.parametrize(
    ("reason", "settings"),
    [
        ("wrapper VecCheckNan", {"wrap": vec_env.VecCheckNan}),
        ("is a DummyVecEnv", {"cls": vec_env.DummyVecEnv}),
        ("distribution of its own", {"policy": Squashed}),
        ("mixes rows", ending_in(Centred)),
        ("random numbers of its own", ending_in(Greedy)),
        ("random numbers of its own", ending_in(Rarely)),
        ("mixes rows", {"change": add_hook}),
        ("random numbers of its own", {"change": replace_forward}),
    ],
)
def test_anything_else_gets_the_original_loop(reason, settings, rollouts):
    ours, theirs = Diary(), Diary()
    settings = {"cls": sb3.ShmVecEnv, "wrap": lambda envs: envs, "policy": "MlpPolicy"} | settings
    with pytest.warns(UserWarning, match=reason) as caught:
        learn(sb3.A2C, make=Late, callback=ours, **settings)
    learn(stable_baselines3.A2C, make=Late, callback=theirs, **settings)
    assert len(caught) == 1 and not rollouts
    assert_same(*([buffer for buffer, *_ in each.rollouts] for each in (ours, theirs)))


def test_an_algorithm_with_a_loop_of_its_own_keeps_it():
    class Recurrent(sb3.RolloutMixin, sb3_contrib.RecurrentPPO):
        pass

    with closing(sb3.ShmVecEnv([Late] * 2)) as envs, pytest.warns(UserWarning, match="Recurrent"):
        model = Recurrent("MlpLstmPolicy", envs, n_steps=4, batch_size=8, n_epochs=1).learn(8)
    assert model.num_timesteps == 8


def test_the_mixin_refuses_a_class_that_it_cannot_serve():
    with pytest.raises(TypeError, match="not on-policy"):
        type("SAC", (sb3.RolloutMixin, stable_baselines3.SAC), {})
    with pytest.raises(TypeError, match="must come first"):
        type("TRPO", (sb3_contrib.TRPO, sb3.RolloutMixin), {})
