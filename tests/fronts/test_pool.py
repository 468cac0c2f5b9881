import multiprocessing
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from envs import SPACES, Sampler, action_for, counters
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from support import assert_same

import shmvec
from shmvec import AsyncPool


class Jittery(Sampler):
    def step(self, action):
        time.sleep(np.random.random() * 0.002)
        return super().step(action)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("num_workers", [None, 2, 0])
def test_each_trajectory_equals_syncs_whatever_the_order(mode, num_workers):
    space = SPACES["nested"]
    env_fns = [partial(Jittery, space)] * 5
    rows, sent = [[] for _ in range(5)], [[] for _ in range(5)]
    with AsyncPool(env_fns, 2, autoreset_mode=mode, num_workers=num_workers) as pool:
        pool.async_reset(seed=3)
        results = []
        for _ in range(60):
            results.append(pool.recv())
            actions, ids = pool.action_space.sample(), results[-1][4]["env_id"]
            pool.send(actions, ids)
            for env, action in zip(ids, iterate(pool.action_space, actions), strict=True):
                sent[env].append(action)
    for observations, *columns, infos in results:
        luck = infos.get("luck", np.zeros(2))
        split = iterate(pool.observation_space, observations)
        for env, *row in zip(infos["env_id"], split, *columns, luck, strict=True):
            rows[env].append(row)
    for env in range(5):
        with closing(SyncVectorEnv([partial(Sampler, space)], autoreset_mode=mode)) as oracle:
            want = [(oracle.reset(seed=3 + env)[0], np.zeros(1), *np.zeros((2, 1), bool), {})]
            for action in sent[env][:-1]:
                want.append(oracle.step(concatenate(space, [action], create_empty_array(space))))
        assert len(rows[env]) > 5
        for row, (observations, *columns, infos) in zip(rows[env], want, strict=True):
            first = next(iterate(oracle.observation_space, observations))
            luck = infos.get("luck", np.zeros(1))
            assert_same(row, [first, *(column[0] for column in columns), luck[0]])


def test_results_come_in_order_of_arrival_so_none_starves():
    with AsyncPool(counters(), 1) as pool:
        pool.async_reset()
        for _ in range(4):
            pool.recv()
        for env in (3, 1, 2, 0):
            pool.send([0], [env])
            time.sleep(0.05)
            pool._engine.wait(0)
        order = []
        for _ in range(4):
            order += pool.recv()[4]["env_id"].tolist()
            pool.send([0], order[-1:])
        assert order == [3, 1, 2, 0]


def test_a_slow_env_holds_up_nobody_and_timeouts_lose_nothing():
    with AsyncPool(counters(3, faulty=None), 2) as pool:
        pool.async_reset(env_ids=[0, 1])
        pool.recv()
        pool.send(action_for("slow", 0, 2), [0, 1])
        with pytest.raises(multiprocessing.TimeoutError):
            pool.recv(timeout=0.05)
        pool.async_reset(seed=10, env_ids=[2])
        observations, rewards, *_, infos = pool.recv()
        assert (infos["env_id"].tolist(), rewards.tolist()) == ([1, 2], [1, 0])
        assert observations[1, 0] == 12


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([0, 3], "env 3 is busy"),
        ([0, 4], "no env 4"),
        ([0, -1], "no env -1"),
        ([0, 0], "twice"),
        ([0.0, 1.0], "integers"),
    ],
)
def test_bad_ids_send_nothing(ids, message):
    with AsyncPool(counters(), 2) as pool:
        pool.async_reset(env_ids=[0, 1])
        pool.recv()
        pool.async_reset(env_ids=[3])
        with pytest.raises(ValueError, match=message):
            pool.send([0, 0], ids)
        with pytest.raises(RuntimeError, match="only 1 envs"):
            pool.recv()


def test_an_error_loses_no_other_result():
    with AsyncPool(counters(3, faulty=None), 2) as pool:
        pool.async_reset(env_ids=[0, 1])
        pool.recv()
        pool.send(action_for("raise", 0, 2), [0, 1])
        with pytest.raises(KeyError):
            pool.recv()
        pool.async_reset(env_ids=[0])
        _, rewards, *_, infos = pool.recv()
        assert dict(zip(infos["env_id"], rewards, strict=True)) == {0: 0, 1: 1}


@pytest.mark.parametrize("fault", ["segfault", "block"])
def test_faults_are_noticed_while_the_others_keep_the_caller_busy(fault):
    with AsyncPool(counters(), 1, step_timeout=0.2, max_restarts=1) as pool:
        pool.async_reset()
        restarts = 0
        with pytest.raises((shmvec.WorkerDiedError, shmvec.EnvTimeoutError), match="env 2"):
            while True:
                *_, truncated, infos = pool.recv()
                restarts += truncated[0]
                pool.send(action_for(fault, infos["env_id"] == 2, 1), infos["env_id"])
        assert restarts == 1


def test_draining():
    with shmvec.AsyncPool(counters(5), 2) as pool:
        assert pool.pending == 0
        pool.async_reset(seed=0)
        pool.send([0, 0], pool.recv()[4]["env_id"])
        assert pool.pending == 5
        with pytest.raises(RuntimeError, match="needs 6 results"):
            pool.recv(count=6)
        with pytest.raises(ValueError, match="count"):
            pool.recv(count=-1)
        first = pool.recv(count=1)[4]["env_id"].tolist()
        observations, *_, infos = pool.recv(count=pool.pending)
        assert sorted(first + infos["env_id"].tolist()) == [0, 1, 2, 3, 4]
        assert observations[:, 0].tolist() == infos["env_id"].tolist() and pool.pending == 0
        assert pool.recv(count=pool.pending)[0].shape == (0, 256)
