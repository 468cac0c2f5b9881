"""With the real DI-engine, in a venv of its own: see .ci/run."""

import copy
import sys
from functools import partial
from types import ModuleType

import gym
import numpy as np
import pytest
import torch
from ding.config import compile_config
from ding.envs import BaseEnv, BaseEnvTimestep, DingEnvWrapper, get_env_manager_cls
from ding.model import DQN
from ding.policy import DQNPolicy
from ding.worker import (
    AdvancedReplayBuffer,
    BaseLearner,
    InteractionSerialEvaluator,
    SampleSerialCollector,
)
from easydict import EasyDict
from support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


def manager(kind, env_fn, n=4, **options):
    cls = get_env_manager_cls(EasyDict(type=kind, import_names=["shmvec.integrations.ding"]))
    return cls([env_fn] * n, EasyDict(cls.default_config() | options))


def cartpole():
    return DingEnvWrapper(gym.make("CartPole-v0"))


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = EasyDict(
        exp_name="test",
        env={"stop_value": 195, "n_evaluator_episode": 4, "manager": {}},
        policy={
            "cuda": False,
            "model": {"obs_shape": 4, "action_shape": 2, "encoder_hidden_size_list": [32, 32]},
            "nstep": 1,
            "learn": {"batch_size": 32, "learning_rate": 1e-3},
            "collect": {"n_sample": 64},
        },
    )
    parts = (
        DQNPolicy,
        BaseLearner,
        SampleSerialCollector,
        InteractionSerialEvaluator,
        AdvancedReplayBuffer,
    )
    kind = get_env_manager_cls(EasyDict(type="shmvec", import_names=["shmvec.integrations.ding"]))
    return compile_config(settings, kind, *parts, save_cfg=False)


def make_policy(config):
    torch.manual_seed(0)
    return DQNPolicy(config.policy, model=DQN(**config.policy.model))


def test_a_collector_gathers_the_same_samples(config):
    """With one env, so that background resets cannot change the order."""
    runs = []
    for kind in ("shmvec", "subprocess"):
        envs = manager(kind, cartpole, n=1)
        envs.seed(0, dynamic_seed=False)
        policy = make_policy(config)
        collector = SampleSerialCollector(
            config.policy.collect.collector, envs, policy.collect_mode
        )
        np.random.seed(0)
        samples = collector.collect(200, policy_kwargs={"eps": 0.3})
        collector.close()
        runs.append([{key: np.asarray(value) for key, value in row.items()} for row in samples])
    assert_same(*runs)
    assert sum(row["done"] for row in runs[0]) > 3


@pytest.mark.parametrize("options", [{}, {"wait_num": 2, "step_wait_timeout": 0.01}])
def test_each_env_has_the_same_timesteps(options):
    runs = []
    for envs in (
        manager("shmvec", cartpole, episode_num=3, **options),
        manager("subprocess", cartpole, episode_num=3),
    ):
        envs.seed(5, dynamic_seed=False)
        envs.launch()
        runs.append({env: [] for env in range(4)})
        while not envs.done:
            actions = {env: np.array([int(obs[3] > 0.5)]) for env, obs in envs.ready_obs.items()}
            for env, timestep in envs.step(actions).items():
                runs[-1][env].append(copy.deepcopy(timestep))
        envs.close()
    assert_same(*runs)


def test_dqn_trains(config):
    policy = make_policy(config)
    before = torch.nn.utils.parameters_to_vector(policy._model.parameters()).clone()
    envs, others = manager("shmvec", cartpole, num_workers=2), manager("shmvec", cartpole)
    envs.seed(0)
    others.seed(0, dynamic_seed=False)
    collector = SampleSerialCollector(config.policy.collect.collector, envs, policy.collect_mode)
    evaluator = InteractionSerialEvaluator(config.policy.eval.evaluator, others, policy.eval_mode)
    learner = BaseLearner(config.policy.learn.learner, policy.learn_mode)
    replay = AdvancedReplayBuffer(config.policy.other.replay_buffer)
    for _ in range(10):
        replay.push(collector.collect(policy_kwargs={"eps": 0.5}), collector.envstep)
        for _ in range(5):
            learner.train(replay.sample(32, learner.train_iter), collector.envstep)
    _, results = evaluator.eval(None, learner.train_iter, collector.envstep)
    for part in (collector, evaluator, learner, replay):
        part.close()
    assert learner.train_iter == 50 and np.min(results["eval_episode_return"]) > 0
    assert not torch.equal(before, torch.nn.utils.parameters_to_vector(policy._model.parameters()))


class Moody(BaseEnv):
    observation_space = gym.spaces.Dict(a=gym.spaces.Box(0, 9, (2,)))
    action_space = reward_space = gym.spaces.Discrete(2)
    name = "moody"

    def __init__(self, start):
        self.start = start

    def reset(self, level=0):
        return {"a": [self.start, level]}

    def step(self, action):
        if action == "give up":
            return BaseEnvTimestep(None, None, True, {"abnormal": True})
        return BaseEnvTimestep({"a": [1, 1]}, np.float32([2]), False, {})

    def seed(self, seed):
        self.start = seed

    def close(self):
        pass

    def __repr__(self):
        return "Moody"


def test_abnormal_steps_parameters_and_attributes():
    envs = manager("shmvec", partial(Moody, 0), n=2)
    envs.seed([3, 4])
    envs.launch({0: {"level": 7}, 1: {}})
    assert envs.ready_obs[0]["a"].tolist() == [3, 7] and envs.start == [3, 4]
    timesteps = envs.step({0: "give up", 1: {"any": "action"}})
    assert timesteps[0] == (None, None, True, {"abnormal": True})
    assert_same(timesteps[1].reward, np.float32([2]))
    assert list(envs.ready_obs) == [1]
    envs.reset({0: None})
    assert list(envs.ready_obs) == [0, 1]
    envs.close()
    assert envs.closed


def test_the_task_pipeline_gathers_the_same_samples(config, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", ModuleType("wandb"))  # imported, but never used
    from ding.framework import OnlineRLContext, task
    from ding.framework.middleware import StepCollector, eps_greedy_handler

    runs = []
    for kind in ("shmvec_v2", "subprocess_v2"):
        envs, policy, rows = manager(kind, cartpole, n=1), make_policy(config), []
        config.seed = 0
        np.random.seed(0)
        with task.start(async_mode=False, ctx=OnlineRLContext()):
            task.use(eps_greedy_handler(config))
            task.use(StepCollector(config, policy.collect_mode, envs))
            task.use(lambda ctx, rows=rows: rows.extend(ctx.trajectories))
            envs.seed(0, dynamic_seed=False)
            task.run(max_step=2)
        envs.close()
        runs.append([[np.asarray(row[key]) for key in ("obs", "action", "done")] for row in rows])
    assert_same(*runs)
    assert len(runs[0]) >= 128


class Sloppy(Moody):
    observation_space = gym.spaces.Box(0, 1, (1,))

    def reset(self):
        return {"view": np.ones(3), "mask": None}

    def step(self, action):
        return BaseEnvTimestep({"view": np.ones(4), "mask": "all"}, np.ones(1), False, {})


def test_without_shared_memory_observations_need_not_fit():
    runs = []
    for kind in ("shmvec", "subprocess"):
        envs = manager(kind, partial(Sloppy, 0), n=2, shared_memory=False)
        envs.launch()
        runs.append([envs.ready_obs, envs.step({0: np.ones(1), 1: np.ones(1)})])
        envs.close()
    assert_same(*runs)
