"""A copy must go on as the original does, and the original is the oracle."""

import collections
import copy
import ctypes
import gc
import gzip
import itertools
import mmap
import os
import pickle
import random
import signal
import socket
import sqlite3
import subprocess
import threading
import tracemalloc
from functools import partial
from operator import attrgetter, itemgetter

import gymnasium
import numpy as np
import psutil
import pytest
from batching import syncs
from envs import SLEEP, SPACES, Sampler
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, ResetNeeded
from model_fronts import FAULT_ACTIONS, LIFETIME, SEED, STEPS, Ledger
from support import (
    CAN_SNAPSHOT,
    QUICKEST,
    assert_same,
    eventually,
    gone,
    sigkill,
    start_script,
    vector,
)

import shmvec
from shmvec import SnapshotError
from shmvec.processes.kept import KeptProcesses

can_fork = pytest.mark.skipif(not CAN_SNAPSHOT, reason="snapshots need Linux")
OWN = np.random.default_rng(0)


class Dice(Sampler):
    """Its reward has a number from each kind of generator."""

    def __init__(self, space=SPACES["discrete"]):
        super().__init__(space)
        self.more = [{"old": np.random.RandomState(0)}, random.Random(0)]
        self.opponent = gymnasium.spaces.Box(0, 1, ())  # which has no generator yet

    def step(self, action):
        observation, _, *ends, info = super().step(action)
        generators = np.random, random, OWN, self.more[0]["old"], self.more[1], self.np_random
        generators += self.np_random.spawn(1)[0], self.opponent.np_random
        draws = np.array([each.random() for each in generators])
        return observation, draws.sum(), *ends, {"luck": info["luck"], "draws": draws}


def play(envs, steps, row=0):
    """Gives every row the same action, and returns the results of one."""
    zero = envs.single_action_space.start if envs.single_action_space.shape == () else 0
    results = [envs.step([zero] * envs.num_envs) for _ in range(steps)]
    return [tuple(part[row] for part in each[:4]) for each in results]


def snapshot_pids(envs):
    keeper = psutil.Process(envs.worker_pids[0]).parent()
    return {each.pid for each in keeper.children()} - set(envs.worker_pids)


@can_fork
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_copies_go_on_as_the_original_did(mode, context):
    with vector([Dice] * 3, autoreset_mode=mode, context=context) as envs:
        envs.reset(seed=0)
        last = play(envs, 4, row=1)[-1][0]
        snapshot, want = envs.snapshot(1), play(envs, 30, row=1)
        assert any(terminated or truncated for *_, terminated, truncated in want)
        for indices in None, [2], 1:
            others = envs.observations.copy()
            observations, _ = envs.restore(snapshot, indices)
            others[slice(None) if indices is None else indices] = last
            assert_same(observations, others)
            assert_same(play(envs, 30, row=2 if indices != 1 else 1), want)
        assert envs.apply(lambda env: shmvec.env_index()) == (0, 1, 2)


class Creature:
    def __init__(self, number):
        self.number = number

    def cry(self):
        return self.number


def newcomer(number):
    """Its class is made after the snapshot, as if its module were imported late."""
    if number >= 200 and not hasattr(Creature, "late"):

        class Late(Creature):
            pass

        Creature.late = Late
    return getattr(Creature, "late", Creature)(number)


class Herd(Ledger):
    """Its reward is the number of whichever creature its set gives first."""

    def __init__(self, make=Creature, number_of=Creature.cry):
        super().__init__()
        self.make, self.number_of = make, number_of
        self.herd = {make(number) for number in range(9)}

    def step(self, action):
        self.herd |= {self.make(10 * self.steps + number) for number in range(9)}
        self.herd.remove(first := next(iter(self.herd)))
        return super().step(action)[0], self.number_of(first), False, False, {}


MEMBERS = {
    "object": (Creature, attrgetter("number")),
    "of a late class": (newcomer, attrgetter("number")),
    "of a class from type": (lambda n: type("Made", (Creature,), {})(n), attrgetter("number")),
    "class": (lambda n: type("Made", (), {"number": n}), attrgetter("number")),
    "method": (lambda n: Creature(n).cry, lambda method: method()),
    "builtin method": (lambda n: collections.deque([n]).pop, lambda method: method()),
    "function": (lambda n: lambda: n, lambda function: function()),
    "generator": (lambda n: (n for _ in "1"), next),
    "builtin object": (lambda n: itertools.repeat(n), next),
    "token": (lambda n: (object(), n), itemgetter(1)),
}


@can_fork
@pytest.mark.parametrize("member", MEMBERS)
def test_copies_order_a_set_as_the_original_did(member):
    with vector([partial(Herd, *MEMBERS[member])]) as envs:
        envs.reset()
        for _ in range(2):
            play(envs, 20)
            snapshot, want = envs.snapshot(0), play(envs, 100)
            envs.restore(snapshot)
            envs.apply(lambda env: setattr(env, "padding", {Ledger() for _ in range(99)}))
            assert_same(play(envs, 100), want)


@can_fork
@pytest.mark.parametrize("member", ["object", "of a class from type", "method", "token"])
def test_a_look_at_the_env_leaves_the_order_of_its_sets_alone(member):
    def draw(env):
        return len({each: "label" for each in [*env.waiting[::-1], env.make(0)]})

    class Queued(Herd):
        def step(self, action):
            self.herd.update(getattr(self, "waiting", ()))
            self.waiting = [self.make(-10 * self.steps - number) for number in range(9)]
            return super().step(action)

    with vector([partial(Queued, *MEMBERS[member])]) as envs:
        envs.reset()
        snapshot, want = envs.snapshot(0), play(envs, 50)
        envs.restore(snapshot)
        for each in want:
            assert_same(play(envs, 1), [each])
            envs.apply(draw)


@can_fork
def test_sets_keep_their_order_after_tracemalloc_has_put_the_allocator_back():
    with vector([partial(Herd, *MEMBERS["function"])]) as envs:
        envs.reset()
        envs.apply(lambda env: tracemalloc.start())
        envs.snapshot(0).close()
        envs.apply(lambda env: tracemalloc.stop())
        snapshot, want = envs.snapshot(0), play(envs, 100)
        envs.restore(snapshot)
        envs.apply(lambda env: setattr(env, "padding", [lambda: 0 for _ in range(99)]))
        assert_same(play(envs, 100), want)


@can_fork
def test_closing_in_the_middle_of_a_snapshot_is_named(monkeypatch):
    def reserve_after_a_signal(processes, reserve=KeptProcesses.reserve_snapshot):
        envs.close()
        return reserve(processes)

    monkeypatch.setattr(KeptProcesses, "reserve_snapshot", reserve_after_a_signal)
    with vector([Ledger]) as envs:
        envs.reset()
        with pytest.raises(ClosedEnvironmentError):
            envs.snapshot(0)


@can_fork
def test_no_object_changes_its_hash_while_it_lives():
    def check(env):
        class Late:
            pass

        old, born = env.herd, {Creature(0) for _ in range(5000)}
        assert all(each.cry in env.cries for each in old)
        for each in *old, *born:
            each.__class__ = Late
        found = all(each in group for group in (old, born) for each in group)
        born.clear()  # other kinds of object then get these addresses
        others = [make() for make in (Late, object, lambda: lambda: 0) for _ in range(2000)]
        hashes = [hash(each) for each in others]
        return found, len(set(hashes)), hashes == list(map(object.__hash__, others))

    with vector([Herd]) as envs:
        envs.reset()
        envs.apply(lambda env: setattr(env, "cries", {each.cry for each in env.herd}))
        envs.restore(envs.snapshot(0))
        assert envs.apply(check) == ((True, 6000, True),)


@can_fork
def test_seeds_part_the_copies_repeatably():
    def draws(seed):
        envs.restore(snapshot, seed=seed)
        return envs.step([0] * 2)[4]["draws"]

    with vector([Dice] * 2) as envs:
        envs.reset(seed=0)
        snapshot = envs.snapshot(0)
        first, again, shifted, listed, same = map(draws, (5, 5, 6, [6, 5], None))
    assert len(np.unique([*first, same[0]])) == 24 and (same[0] == same[1]).all()
    assert_same([again, shifted[0], listed], [first, first[1], first[::-1]])


@can_fork
@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
def test_a_snapshot_of_an_ended_episode_is_still_ended(mode):
    with vector([Ledger] * 2, autoreset_mode=mode) as envs:
        envs.reset(seed=0)
        start = envs.snapshot(0)
        assert envs.step([30, 0])[2].tolist() == [True, False]
        envs.restore(envs.snapshot(0), 1)
        envs.restore(start, 0)
        if mode == "Disabled":
            with pytest.raises(AssertionError, match="env 1 has ended"):
                envs.step([1, 1])
        else:
            rollout = envs.rollout(lambda _, rows: [1] * len(rows), 1)
            assert rollout.starts.tolist() == [[True, False], [False, True]]
            assert rollout.valid.tolist() == [[True, False]]


@can_fork
def test_a_long_line_of_copies_grows_no_stack_and_leaks_nothing():
    def measure(env):
        import inspect

        return len(inspect.stack(0)), len(os.listdir("/dev/fd")), threading.active_count()

    with vector([Ledger]) as envs:
        envs.reset()
        found = set()
        for _ in range(25):
            with envs.snapshot(0) as snapshot:
                envs.restore(snapshot)
            found.add(envs.apply(measure))
            lifetime = envs.step([0])[0][0, LIFETIME]
        assert len(found) == 1 and lifetime == 22  # every eighth step is a reset
        eventually(lambda: not snapshot_pids(envs))


class Holding(Ledger):
    def __init__(self, make):
        super().__init__()
        self.held = make()

    def close(self):
        getattr(self.held, "kill", int)()


def thread():
    threading.Thread(target=threading.Event().wait, name="camera", daemon=True).start()


def native_thread():
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)


@can_fork
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (thread, "its thread 'camera'"),
        (native_thread, "its native thread"),
        (lambda: signal.alarm(500), "its running timer"),
        (socket.socketpair, "its socket"),
        (os.pipe, "its pipe"),
        (partial(subprocess.Popen, SLEEP, stdout=subprocess.PIPE), "its child process sleep"),
        (partial(mmap.mmap, -1, 10), "the memory that it shares"),
        (lambda: sqlite3.connect("base").execute("create table t (x)"), "base.*SQLite"),
        (partial(gzip.open, os.devnull, "wt"), "its compressed file '/dev/null'"),
    ],
)
def test_what_a_fork_cannot_copy_is_named_and_harms_nothing(make, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with vector([partial(Holding, make), Ledger], max_restarts=1) as envs:
        envs.reset()
        with pytest.raises(SnapshotError, match=f"{name}.*use set_state") as caught:
            envs.snapshot(0)
        assert caught.value.env_id == 0 and not snapshot_pids(envs)
        assert envs.step([1, 1])[0][:, STEPS].tolist() == [1, 1]


@can_fork
@pytest.mark.parametrize(
    ("env_fns", "options", "cause"),
    [
        ([Ledger] * 2, {"num_workers": 1}, "its worker holds 2 envs"),
        ([Ledger], {"num_workers": 0}, "your own process"),
        ([Ledger] * 2, {"reset_ahead": True}, "reset_ahead"),
        (syncs(Ledger, [2]), {}, "batched env"),
    ],
)
def test_setups_that_cannot_be_copied(env_fns, options, cause):
    with vector(env_fns, **options) as envs, pytest.raises(SnapshotError, match=cause):
        envs.reset()
        envs.snapshot(0)


def test_other_systems_are_pointed_to_set_state(monkeypatch):
    monkeypatch.setattr("shmvec.engine.snapshots.PORTABLE", True)
    with vector([Ledger]) as envs, pytest.raises(SnapshotError, match=r"Windows.*set_state"):
        envs.snapshot(0)


class Parallel(Ledger):
    def step(self, action):
        import cv2
        import threadpoolctl

        cv2.setNumThreads(3), threadpoolctl.threadpool_limits(3)
        cv2.resize(np.ones((900, 900, 3), np.uint8), (1500, 1500))
        np.ones((400, 400)) @ np.ones((400, 400))
        return *super().step(action)[:4], {"threads": psutil.Process().num_threads()}


@can_fork
def test_the_idle_pools_of_numpy_and_opencv_do_not_count():
    with vector([Parallel] * 2, context=QUICKEST, step_timeout=30) as envs:
        envs.reset()
        assert envs.step([1, 1])[4]["threads"].min() > 2
        envs.restore(envs.snapshot(0), 1)
        assert envs.step([1, 1])[4]["threads"].min() > 2


@can_fork
def test_a_snapshot_is_freed_and_misuse_is_named():
    with vector([Ledger]) as envs, vector([Ledger]) as other:
        with pytest.raises(ResetNeeded):
            envs.snapshot(0)
        envs.reset()
        dropped, closed, killed, kept = (envs.snapshot(0) for _ in range(4))
        pids = snapshot_pids(envs)
        assert len(pids) == 4 and copy.deepcopy([kept]) == [kept]
        del dropped
        gc.collect()
        closed.close()
        sigkill(envs._engine._workers.processes._table.snapshots()[2])
        eventually(lambda: len(snapshot_pids(envs)) == 1 and killed.closed)
        for error, message, call in [
            (SnapshotError, "closed", partial(envs.restore, closed)),
            (SnapshotError, "killed", partial(envs.restore, killed)),
            (ValueError, "another vector env", partial(other.restore, kept)),
            (ValueError, "no env 1", partial(envs.snapshot, 1)),
            (TypeError, "takes a Snapshot", partial(envs.restore, 0)),
            (TypeError, "cannot be pickled", partial(pickle.dumps, kept)),
        ]:
            with pytest.raises(error, match=message):
                call()
        envs.step_async([1])
        with pytest.raises(AlreadyPendingCallError):
            envs.restore(kept)
        assert envs.step_wait()[0][0, STEPS] == 1 and not kept.closed
    assert kept.closed and all(map(gone, pids))
    with pytest.raises(ClosedEnvironmentError):
        envs.restore(kept)


@can_fork
def test_the_number_of_snapshots_is_limited():
    with vector([Ledger]) as envs:
        envs.reset()
        table = envs._engine._workers.processes._table
        assert [table.reserve_snapshot() for _ in range(1023)][-1] == 1022
        last = envs.snapshot(0)
        with pytest.raises(SnapshotError, match="may have 1024 snapshots"):
            envs.snapshot(0)
        last.close()
        assert not envs.snapshot(0).closed


@can_fork
@pytest.mark.parametrize("victim", ["caller", "keeper"])
def test_no_snapshot_outlives_a_kill(victim, tmp_path):
    source = """
        import gymnasium, psutil, shmvec, time
        envs = shmvec.ShmVectorEnv([lambda: gymnasium.make("CartPole-v1")], context="fork")
        envs.reset()
        envs.restore(first := envs.snapshot(0))
        second = envs.snapshot(0)
        print(psutil.Process(envs.worker_pids[0]).ppid(), flush=True)
        time.sleep(100)
    """
    with start_script(tmp_path, source) as script:
        keeper = psutil.Process(int(script.stdout.readline()))
        pids = [each.pid for each in keeper.children()]
        assert len(pids) == 3
        os.kill(script.pid if victim == "caller" else keeper.pid, signal.SIGKILL)
        try:
            eventually(lambda: all(map(gone, pids)))
        finally:
            script.kill()


@can_fork
@pytest.mark.parametrize("fault", ["raise", "exit", "block"])
def test_a_copy_is_timed_and_restarted(fault, caplog):
    with vector([Ledger] * 2, max_restarts=1, step_timeout=1) as envs:
        envs.reset(seed=0)
        envs.step([1, 2])
        last, _ = envs.restore(snapshot := envs.snapshot(0), 1)
        observations, _, _, truncations, infos = envs.step([1, FAULT_ACTIONS[fault]])
        assert truncations.tolist() == [False, True] and (observations[1] == last[1]).all()
        assert fault != "block" or "in step" in infos["restart_cause"][1]
        with pytest.raises(SnapshotError, match="has been restarted"):
            envs.snapshot(1)
        envs.restore(snapshot, 1)
        observations, *_, infos = envs.step([1, 1])
        assert observations[:, STEPS].tolist() == [3, 2] and not infos


@can_fork
def test_a_restore_brings_a_dead_row_back():
    with vector([Ledger]) as envs:
        envs.reset(seed=3)
        snapshot = envs.snapshot(0)
        with pytest.raises(shmvec.WorkerDiedError):
            envs.step([FAULT_ACTIONS["exit"]])
        envs.restore(snapshot)
        assert envs.step([1])[0][0, SEED] == 3


def set_steps(env, steps):
    env.steps, env.total = steps, 0
    return env.observe()


@pytest.mark.parametrize("options", [{}, {"num_workers": 0}, {"reset_ahead": True}], ids=str)
def test_set_state_puts_a_row_in_mid_episode(options):
    with vector([Ledger] * 3, context=QUICKEST, **options) as envs:
        with pytest.raises(ResetNeeded):
            envs.set_state(set_steps, [0] * 3)
        envs.reset()
        envs.step([30, 30, 1])
        observations, infos = envs.set_state(set_steps, np.array([4, 2]), [2, 0])
        assert observations[:, STEPS].tolist() == [2, 1, 4] and infos == {}
        rollout = envs.rollout(lambda _, rows: [1] * len(rows), 1)
        assert rollout.observations[..., STEPS].tolist() == [[2, 1, 4], [3, 0, 5]]
        assert rollout.valid.tolist() == [[True, False, True]] and not rollout.starts[0].any()
        with pytest.raises(ValueError, match=r"For one row, pass \[state\]"):
            envs.set_state(set_steps, 3, 0)
        with pytest.raises(ValueError, match="must return the env's new observation"):
            envs.set_state(lambda env, state: None, [0], 0)
        with pytest.raises(ValueError, match="observation alone"):
            envs.set_state(lambda env, state: (env.observe(), {}), [0], 0)
        assert envs.set_state(set_steps, [6], 1)[0][1, STEPS] == 6


def test_set_state_after_a_restart():
    def put(env, state):
        env.unwrapped.state = state
        return np.float32(state)

    with vector([partial(gymnasium.make, "CartPole-v1")], max_restarts=1) as envs:
        envs.reset()
        assert envs.step([9])[3].all()
        envs.set_state(put, [np.float64([1, 0, 0, 0])])
        observations, *_, truncations, _ = envs.step([0])
        assert observations[0, 0] == 1 and not truncations.any() and envs.valid.all()
