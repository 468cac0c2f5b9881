"""Batched envs of JAX, and `VecEnv`s under ShmVecEnv."""

import os
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from batching import Arena
from envs import SPACES, Sampler
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import make_vec_env
from support import assert_same, run_script

import shmvec
from shmvec.integrations import sb3


@pytest.mark.timeout(240)  # JAX is imported, and compiles the env, in four processes
def test_gymnasiums_jax_envs(tmp_path):
    source = f"""
        import sys
        sys.path.append({os.path.dirname(os.path.dirname(__file__))!r})
        from functools import partial
        import gymnasium, shmvec
        from batching import check_side_by_side

        make = partial(gymnasium.make_vec, "phys2d/CartPole-v1", max_episode_steps=3)
        with shmvec.ShmVectorEnv([partial(make, 2)]) as envs:
            envs.reset()
        print("jax" in sys.modules, check_side_by_side([partial(make, 2)] * 2, steps=8))
    """
    assert run_script(tmp_path, source) == "False 8\n"


def test_tensors_in_both_directions():
    class OfTensors(Arena):
        def step(self, actions):
            observations, *rest, _ = super().step(actions)
            tensor = torch.tensor(observations, requires_grad=True)
            return tensor, *map(torch.tensor, rest), {"cost": tensor[:, 0]}

    with shmvec.ShmVectorEnv([partial(OfTensors, 2)] * 2) as envs:
        envs.reset()
        observations, rewards, *_, infos = envs.step(torch.tensor([0, 1, 2, 0]))
    assert rewards.tolist() == [0, 1, 2, 0]
    assert_same(infos, {"cost": observations[:, 0].astype(float)})


class Engine(vec_env.VecEnv):
    """As game engines' are: it has no seeds, attributes or terminal observations."""

    def __init__(self, size):
        self.num_envs, self.ages = size, np.zeros(size)
        self.observation_space = gymnasium.spaces.Dict(age=gymnasium.spaces.Box(0, 99, (1,)))
        self.action_space = gymnasium.spaces.Discrete(3)

    def reset(self):
        return {"age": self.ages[:, None]}

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        if (self.actions == 9).any():
            os._exit(1)
        self.ages += 1 + self.actions
        self.ages[dones := self.ages > 5] = 0
        return self.reset(), list(self.actions), dones, [{"map": "hills"}] * self.num_envs

    def close(self):
        pass

    def seed(self, seed=None):
        pass

    get_attr = set_attr = env_method = env_is_wrapped = NotImplemented


def dummies(make, sizes):
    return [partial(vec_env.DummyVecEnv, [make] * size) for size in sizes]


@pytest.mark.parametrize("space", ["vector", "discrete"])
def test_two_dummy_vec_envs_equal_one(space):
    make, results = partial(Sampler, SPACES[space]), []
    for envs in sb3.ShmVecEnv(dummies(make, [3, 2])), vec_env.DummyVecEnv([make] * 5):
        with closing(envs):
            envs.seed(4), envs.action_space.seed(0), envs.set_options([{}, {"a": 1}, {}, {}, {}])
            found = [envs.reset(), list(envs.reset_infos)]
            for _ in range(20):
                actions = np.stack([envs.action_space.sample() for _ in range(5)])
                found += [envs.step(actions), list(envs.reset_infos)]
            envs.set_attr("level", 1), envs.set_attr("level", 2, [4, 1])
            found += [envs.get_attr("level", [4, 0, -4, 4]), envs.has_attr("height")]
            found += [envs.env_method("get_wrapper_attr", name="np_random_seed", indices=3)]
            results.append([*found, envs.env_is_wrapped(gymnasium.Wrapper)])
    assert_same(*results)


def test_a_game_engines_infos_are_unchanged_and_its_crash_is_a_time_limit():
    with closing(sb3.ShmVecEnv([partial(Engine, 2), partial(Engine, 1)], max_restarts=1)) as envs:
        envs.reset()
        envs.step(np.array([2, 0, 1]))
        observations, _, dones, infos = envs.step(np.array([2, 0, 9]))
        assert envs.apply(getattr, "num_envs", indices=1) == (1,)
    assert observations["age"].tolist() == [[0], [2], [0]] and dones.tolist() == [1, 0, 1]
    assert infos[:2] == [{"map": "hills"}] * 2 and infos[2]["restarted"]
    assert infos[2]["TimeLimit.truncated"] and infos[2]["terminal_observation"]["age"] == 2


def test_a_restarted_batch_does_not_repeat_its_factorys_seed():
    make = partial(make_vec_env, "CartPole-v1", 1, seed=0)
    with closing(sb3.ShmVecEnv([make], max_restarts=2)) as envs:
        firsts = [envs.reset(), *(envs.step(np.array([7]))[0] for _ in range(2))]
    assert len(np.unique(firsts)) == 12


@pytest.mark.filterwarnings("error:.*slower loop")
def test_our_ppo_learns_the_same_on_batches():
    torch.set_num_threads(1)
    make, weights = partial(gymnasium.make, "CartPole-v1", max_episode_steps=11), []
    for env_fns in dummies(make, [3, 1]), [make] * 4:
        envs = vec_env.VecNormalize(vec_env.VecFrameStack(sb3.ShmVecEnv(env_fns), 2))
        with closing(envs):
            model = sb3.PPO("MlpPolicy", envs, n_steps=16, n_epochs=1, seed=0).learn(192)
        weights.append(model.policy.parameters_to_vector())
    assert_same(*weights)


def test_each_front_names_the_others_batches():
    with pytest.raises(TypeError, match="only ShmVecEnv takes Stable-Baselines3's"):
        shmvec.ShmVectorEnv([partial(Engine, 2)])
    with pytest.raises(TypeError, match="Only ShmVectorEnv takes Gymnasium's"):
        sb3.ShmVecEnv([partial(Arena, 2)])
