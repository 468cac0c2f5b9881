"""ShmvecVectorEnv beside Tianshou's DummyVectorEnv."""

import copy
import os
import time
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from envs import Counter
from gymnasium import spaces
from old_style import Robot
from pettingzoo.classic.tictactoe import tictactoe
from support import assert_same, check_documented, eventually
from tianshou.algorithm import DQN, PPO
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.multiagent.marl import MultiAgentOffPolicyAlgorithm
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import AsyncCollector, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, PettingZooEnv, SubprocVectorEnv, VectorEnvNormObs
from tianshou.trainer import OffPolicyTrainerParams, OnPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic

import shmvec
from shmvec.integrations.tianshou import ShmvecVectorEnv

cartpole = partial(gymnasium.make, "CartPole-v1", max_episode_steps=30)
TRAINER = {"max_epochs": 1, "epoch_num_steps": 400, "test_step_num_episodes": 3, "batch_size": 32}
TRAINER |= {"verbose": False, "show_progress": False}


class Masked(gymnasium.ObservationWrapper):
    """Tianshou's form of a mask. Unless `declared`, the space does not tell of it."""

    def __init__(self, declared):
        super().__init__(cartpole())
        if declared:
            mask = spaces.MultiBinary(2)
            self.observation_space = spaces.Dict(obs=self.observation_space, mask=mask)

    def observation(self, observation):
        return {"obs": observation, "mask": [True, bool(observation[2] > -0.02)]}


def board():
    return PettingZooEnv(tictactoe.env())


def changed(change):
    return gymnasium.wrappers.TransformObservation(cartpole(), change, None)


ENVS = {
    "cartpole": cartpole,
    "pendulum": partial(gymnasium.make, "Pendulum-v1", max_episode_steps=7),
    "lake": partial(gymnasium.make, "FrozenLake-v1"),
    "dict": partial(Masked, True),
    "mask": partial(Masked, False),
    "float64 in a Box of float32": partial(changed, lambda each: each.astype(float) / 3),
    "ragged": partial(changed, lambda each: each[: 3 + (each[2] > 0)]),
    "dict actions": lambda: gymnasium.wrappers.TransformAction(
        cartpole(), lambda action: action["push"], spaces.Dict(push=spaces.Discrete(2))
    ),
}


class Spaceless:
    """It has no spaces, and can be stepped past its end, as LIBERO's evaluation does."""

    def __init__(self, size):
        self.size = size

    def reset(self):
        self.steps = 0
        return np.zeros(self.size, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.full(self.size, self.steps + action, np.float32), 1.0, self.steps > 1, False, {}

    def close(self):
        pass


class Sized(Spaceless, gymnasium.Env):
    action_space = spaces.Discrete(3)

    def __init__(self, size):
        self.size, self.observation_space = size, spaces.Box(0, 9, (size,))


@pytest.mark.parametrize("sizes", [(2, 2), (2, 3), (3, 2)], ids=str)
@pytest.mark.parametrize("kind", [Spaceless, Sized])
def test_unlike_sizes_no_spaces_and_steps_past_the_end(kind, sizes):
    def run(envs):
        with closing(envs):
            results = [envs.reset(), *(envs.step(np.array([1, 2])) for _ in range(4))]
            return [*results, envs.step(np.array([0]), [1]), envs.reset(0)]

    env_fns = [partial(kind, size) for size in sizes]
    assert_same(run(ShmvecVectorEnv(env_fns)), run(SubprocVectorEnv(env_fns, context="fork")))


def test_unlike_sizes_survive_a_restart():
    with closing(ShmvecVectorEnv([partial(Sized, 2), partial(Sized, 3)], max_restarts=1)) as envs:
        envs.reset()
        os.kill(envs.worker_pids[1], 9)
        assert envs.step(np.array([0, 0]))[3].tolist() == [False, True]
        assert [each.shape for each in envs.reset()[0]] == [(2,), (3,)]


@pytest.mark.parametrize("options", [{}, {"num_workers": "auto"}, {"context": "spawn"}], ids=str)
@pytest.mark.parametrize("name", ENVS)
def test_any_envs_in_any_order(name, options):
    def run(envs):
        rng = np.random.default_rng(0)
        sampler = ENVS[name]().action_space
        sampler.seed(0)
        with closing(envs):
            results = [envs.seed(3), envs.reset(), envs.reset(2, seed=9)]
            for _ in range(40):
                ids = rng.permutation(4)[: rng.integers(1, 5)].tolist()
                results.append(got := envs.step(np.array([sampler.sample() for _ in ids]), ids))
                if (ended := got[2] | got[3]).any():
                    results.append(envs.reset(np.array(ids)[ended]))
        return results

    assert_same(
        run(ShmvecVectorEnv([ENVS[name]] * 4, **options)), run(DummyVectorEnv([ENVS[name]] * 4))
    )


class Stateful(Net):
    """Tianshou 2.1's AsyncCollector fails on a policy without a state, whatever the envs."""

    def forward(self, obs, state=None, info=None):
        return super().forward(obs)[0], np.zeros((len(obs), 1))


def dqn(inputs, actions, net=Net):
    model = net(state_shape=inputs, action_shape=actions, hidden_sizes=[16])
    space = spaces.Discrete(actions)
    policy = DiscreteQLearningPolicy(model=model, action_space=space, eps_training=0.3)
    return DQN(policy=policy, optim=AdamOptimizerFactory(), target_update_freq=10)


def ppo():
    net = partial(Net, state_shape=4, hidden_sizes=[16])
    actor = DiscreteActor(preprocess_net=net(), action_shape=2)
    policy = DiscreteActorPolicy(actor=actor, action_space=spaces.Discrete(2))
    critic = DiscreteCritic(preprocess_net=net())
    return PPO(policy=policy, critic=critic, optim=AdamOptimizerFactory())


def players():
    return MultiAgentOffPolicyAlgorithm(algorithms=[dqn(18, 9), dqn(18, 9)], env=board())


@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    ("make", "learner"),
    [
        (cartpole, partial(dqn, 4, 2)),
        (cartpole, ppo),
        (ENVS["dict"], partial(dqn, 4, 2)),
        (board, players),
    ],
    ids=["DQN", "PPO", "DQN with masks", "two DQNs on PettingZoo"],
)
def test_training_reaches_the_same_weights(make, learner):
    def weights(algorithm):
        parts = algorithm._dispatcher.algorithms.values() if learner is players else [algorithm]
        return [each.detach().numpy().copy() for part in parts for each in part.parameters()]

    def train(cls):
        np.random.seed(0), torch.manual_seed(0)
        algorithm, wrap = learner(), VectorEnvNormObs if learner is ppo else lambda envs: envs
        before = weights(algorithm)
        with closing(wrap(cls([make] * 4))) as envs, closing(wrap(cls([make] * 2))) as tests:
            envs.seed(0), tests.seed(9)
            collector = Collector(
                algorithm, envs, VectorReplayBuffer(800, 4), exploration_noise=True
            )
            options = {
                "training_collector": collector,
                "test_collector": Collector(algorithm, tests),
            }
            options |= TRAINER | {"collection_step_num_env_steps": 100}
            if learner is ppo:
                algorithm.run_training(OnPolicyTrainerParams(**options))
            else:
                if make is cartpole:
                    collector.collect(n_step=40, random=True, reset_before_collect=True)
                options |= {"update_step_num_gradient_steps_per_sample": 0.1}
                if make is board:
                    options |= {"multi_agent_return_reduction": lambda returns: returns[:, 0]}
                algorithm.run_training(OffPolicyTrainerParams(**options))
        assert (weights(algorithm)[0] != before[0]).any()
        return weights(algorithm)

    assert_same(train(partial(ShmvecVectorEnv, num_workers="auto")), train(DummyVectorEnv))


class Uneven(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(os.urandom(1)[0] / 1e5)
        return self.env.step(action)


@pytest.mark.parametrize("options", [{"wait_num": 2}, {"timeout": 1e-3}], ids=str)
@pytest.mark.parametrize("name", ["cartpole", "dict"])
@pytest.mark.filterwarnings("ignore:Using async setting")
def test_the_async_collector_stores_each_envs_own_trajectory(name, options):
    with closing(ShmvecVectorEnv([lambda: Uneven(ENVS[name]())] * 4, **options)) as envs:
        collector = AsyncCollector(dqn(4, 2, Stateful), envs, buffer := VectorReplayBuffer(4000, 4))
        collector.collect(n_step=20, reset_before_collect=True)
        collector.reset()  # with steps still out
        envs.seed(0)
        collector.reset()
        collector.collect(n_step=100)
        assert collector.collect(n_episode=5).n_collected_episodes >= 5
    for env, part in enumerate(buffer.buffers):
        plain = cartpole()
        plain.reset(seed=env), plain.reset()
        for row in range(len(part)):
            observation, _, *flags, _ = plain.step(int(part.act[row]))
            stored = part.obs_next[row]
            assert_same(stored.obs if name == "dict" else stored, observation)
            if any(flags):
                plain.reset()
        assert len(part) > 5


def test_a_slow_env_stays_waiting(tmp_path):
    def gated():
        wait = lambda action: eventually((tmp_path / "open").exists) or action  # noqa: E731
        return gymnasium.wrappers.TransformAction(cartpole(), wait, None)

    with closing(ShmvecVectorEnv([cartpole, gated, cartpole], wait_num=2)) as envs:
        envs.reset()
        assert sorted(info["env_id"] for info in envs.step(torch.zeros(3, dtype=int))[4]) == [0, 2]
        assert (envs.waiting_id, envs.ready_id) == ([1], [0, 2])
        with pytest.raises(ValueError, match="env 1 is busy"):
            envs.step([0], [1])
        assert len(envs.reset([2])[0]) == len(envs.get_env_attr("spec", 0)) == 1
        (tmp_path / "open").touch()
        assert envs.step(None, envs.waiting_id)[4].tolist() == [{"env_id": 1}]
        with pytest.raises(RuntimeError, match="forever"):
            envs.step(None)


def test_attributes():
    check_documented(ShmvecVectorEnv)
    with closing(ShmvecVectorEnv([partial(Masked, True)] * 3)) as envs:
        assert len(envs) == 3 and envs.observation_space == [Masked(True).observation_space] * 3
        envs.set_env_attr("gravity", 1.0, np.int64(1))
        assert envs.get_env_attr("gravity", [1, 0]) == [1.0, 9.8]
        assert envs.get_env_attr("nothing") == [None] * 3 and not hasattr(envs, "nothing")
        assert envs.apply(type, indices=0) == (Masked,) and envs.metadata[0]["render_fps"] == 50
        assert copy.copy(envs.spec[0]).id == "CartPole-v1"
    assert envs.is_closed


def test_an_error_leaves_the_envs_usable_and_a_restart_truncates():
    env_fns = [Counter, partial(Counter, faults={"step": "raise"})]
    with closing(ShmvecVectorEnv(env_fns)) as envs:
        envs.reset()
        with pytest.raises(KeyError):
            envs.step([0, 0])
        assert len(envs.step([0], 0)[0]) == 1
    with closing(ShmvecVectorEnv([board] * 2, max_restarts=1)) as envs:
        envs.reset()
        before = envs.step([0, 0])[0]
        os.kill(envs.worker_pids[1], 9)
        observations, rewards, _, truncated, infos = envs.step([1, 1])
        assert truncated.tolist() == [False, True] and infos[1]["restarted"]
        assert rewards.tolist() == [[0, 0]] * 2 and observations[1]["mask"] == before[1]["mask"]
        assert all(envs.reset(1)[0][0]["mask"])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"wait_num": 3}, ValueError, "there are 2 envs"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"reset_ahead": True}, TypeError, "no option 'reset_ahead'"),
        ({"env_fns": [Robot]}, TypeError, r"shmvec\.adapt"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ShmvecVectorEnv(**{"env_fns": [cartpole] * 2} | arguments)


def test_an_adapted_env():
    with closing(ShmvecVectorEnv([lambda: shmvec.adapt(Robot())] * 2)) as envs:
        envs.seed(5)
        place = envs.step(np.zeros((2, 2)))[0][1]["place"]
        assert place[0] == np.random.default_rng(6).random()
