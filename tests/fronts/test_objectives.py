"""Vector rewards equal those of MO-Gymnasium's own vector env."""

import copy
from contextlib import closing
from functools import partial

import mo_gymnasium
import numpy as np
import pytest
from envs import Counter, Scripted, action_for
from mo_gymnasium.wrappers.vector import MORecordEpisodeStatistics, MOSyncVectorEnv
from support import assert_same, vector

import shmvec
from shmvec.recording import Recorder


@pytest.mark.parametrize("name", ["deep-sea-treasure-v0", "mo-mountaincar-v0", "mo-hopper-v5"])
def test_real_envs(name):
    env_fns = [partial(mo_gymnasium.make, name, max_episode_steps=15)] * 3
    with closing(MOSyncVectorEnv(env_fns)) as oracle:
        shape = oracle.reward_space.shape
        with vector(env_fns, reward_shape=shape, num_workers=2) as envs:
            assert envs.reward_space == oracle.reward_space
            got, want = [envs.reset(seed=1)], [oracle.reset(seed=1)]
            oracle.action_space.seed(0)
            for _ in range(40):
                actions = oracle.action_space.sample()
                got.append(envs.step(actions))
                want.append(copy.deepcopy(oracle.step(actions)))
    assert_same(got, want)


def test_mo_gymnasiums_wrapper_takes_it():
    env_fns = [partial(mo_gymnasium.make, "mo-mountaincar-v0", max_episode_steps=4)] * 2
    with closing(MORecordEpisodeStatistics(vector(env_fns, reward_shape=3))) as envs:
        envs.reset(seed=0)
        results = [envs.step([0, 2]) for _ in range(4)]
    assert_same(results[-1][4]["episode"]["r"], sum(each[1] for each in results))


@pytest.mark.parametrize("size", [2, 20_000])  # the second outgrows the mailbox
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_pool(size, mode):
    rewards = np.arange(3 * size).reshape(3, size)
    env_fns = [partial(Scripted, reward=row.tolist(), done=True, info={"a": 1}) for row in rewards]
    with shmvec.AsyncPool(env_fns, reward_shape=(size,), autoreset_mode=mode) as pool:
        pool.async_reset()
        assert_same(pool.recv()[1], np.zeros((3, size), np.float32))
        pool.send([0, 0, 0], [2, 0, 1])
        _, got, *_, infos = pool.recv()
    assert_same(got, rewards[infos["env_id"]].astype(np.float32))


def test_a_restart_gives_zeros():
    def make():
        env = Counter()
        env.gain = np.array([1, 2])
        return env

    with vector([make] * 2, reward_shape=[2], max_restarts=1) as envs:
        envs.reset()
        assert envs.step(action_for("segfault", 1, 2))[1].tolist() == [[1, 2], [0, 0]]


@pytest.mark.parametrize(
    ("reward", "shape", "message"),
    [
        (np.zeros(3), None, r"env 0: .*reward_shape=\(3,\)"),
        ([1, 2], (3,), r"env 0: reward has shape \(2,\), expected \(3,\)"),
        (1.0, (3,), r"env 0: reward has shape \(\)"),
    ],
)
def test_a_reward_of_another_shape(reward, shape, message):
    with vector([partial(Scripted, reward=reward)], reward_shape=shape) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=message):
            envs.step([0])


@pytest.mark.parametrize("shape", [0, (-1,), "2", (2.0,), (1 << 40,)])
def test_bad_shapes(shape):
    with pytest.raises(ValueError, match="reward_shape"):
        vector([Scripted], reward_shape=shape)


def test_the_recorder_refuses_them(tmp_path):
    with vector([Scripted], reward_shape=2) as envs, pytest.raises(TypeError, match="scalar"):
        Recorder(envs, tmp_path)
