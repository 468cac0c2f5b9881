import multiprocessing
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from envs import SPACES, Counter, Sampler, action_for, counters
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from support import assert_same, eventually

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


@pytest.mark.parametrize("num_workers", [None, 2, 0])
def test_named_envs_come_in_that_order_with_their_own_infos(num_workers):
    space = SPACES["nested"]
    plain = [Sampler(space) for _ in range(4)]
    env_fns = [partial(Jittery, space)] * 4
    with AsyncPool(env_fns, merge_infos=False, num_workers=num_workers) as pool:
        pool.async_reset(seed=0)
        for ids in ([3, 0], np.array([2, 1], np.uint8)):
            observations, *_, infos = pool.recv(env_ids=ids)
            want = [plain[env].reset(seed=int(env)) for env in ids]
            assert_same(
                observations,
                concatenate(space, [row[0] for row in want], create_empty_array(space, 2)),
            )
            assert_same(
                infos, [row[1] | {"env_id": int(env)} for row, env in zip(want, ids, strict=True)]
            )
        pool.send(observations, [2, 1])
        actions = dict(zip([2, 1], [row[0] for row in want], strict=True))
        _, rewards, _, _, infos = pool.recv(env_ids=[1, 2])
        want = [plain[env].step(actions[env]) for env in (1, 2)]
        assert rewards.tolist() == [row[1] for row in want]
        assert [info["luck"] for info in infos] == [row[4]["luck"] for row in want]


def test_whatever_is_ready_while_one_env_is_not(tmp_path):
    class Gated(Sampler):
        def reset(self, *, seed=None, options=None):
            eventually(lambda: seed or (tmp_path / "open").exists())
            return super().reset(seed=seed)

    with AsyncPool([partial(Gated, SPACES["nested"])] * 3) as pool:
        assert pool.wait() == []
        pool.async_reset(seed=0)
        assert sorted(pool.wait(2)) == sorted(pool.wait(3, timeout=0.05)) == [1, 2]
        with pytest.raises(multiprocessing.TimeoutError):
            pool.recv(0.01, env_ids=[1, 0])
        assert pool.recv(env_ids=(ids := pool.wait(0)))[4]["env_id"].tolist() == ids
        assert len(pool.recv(env_ids=pool.wait(0))[1]) == 0
        for ids, error in [({0, 1}, RuntimeError), ([0, 0], ValueError), ([3], ValueError)]:
            with pytest.raises(error):
                pool.recv(env_ids=ids)
        with pytest.raises(TypeError, match="env_ids="):
            pool.recv([0])
        with pytest.raises(ValueError, match="not both"):
            pool.recv(count=1, env_ids=[0])
        (tmp_path / "open").touch()
        assert pool.wait(9) == [0] and pool.pending == 1


def test_an_error_waits_until_its_env_is_named():
    env_fns = [partial(Counter, faults={"reset": "raise"}), Counter, Counter]
    with AsyncPool(env_fns) as pool:
        pool.async_reset()
        eventually(lambda: len(pool.wait(0)) == 3)
        assert pool.recv(env_ids=[2])[4]["env_id"].tolist() == [2]
        with pytest.raises(KeyError):
            pool.recv(env_ids=[1, 0])
        assert pool.wait() == [1]
