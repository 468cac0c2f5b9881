"""apply, options for each env, and stats, on each front that has them."""

import operator
import os
import time
from contextlib import contextmanager
from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import Counter, action_for, counters, events
from gymnasium.error import AlreadyPendingCallError
from support import run_script, vector

import shmvec


@contextmanager
def manager(env_fns, **options):
    with shmvec.EnvManager(env_fns, **options) as envs:
        envs.launch()
        yield envs


FRONTS = pytest.mark.parametrize("front", [shmvec.ShmVectorEnv, shmvec.AsyncPool, manager])


def gain(env):
    return env.gain


def note(env, event):
    env.note(event)


@FRONTS
def test_apply_runs_where_the_env_lives(front):
    with front(counters(3)) as envs:
        assert envs.apply(lambda env: os.getpid()) == envs.worker_pids
        assert envs.apply(type, indices=np.int32(1)) == (Counter,)
        for index in range(3):
            envs.apply(setattr, "gain", 10 * index, indices=index)
        assert envs.apply(gain, indices=np.array([2, 0])) == (20, 0)
        assert envs.apply(gain, indices=(i for i in [1])) == (10,)
        assert envs.apply(gain, indices=[]) == ()
        with pytest.raises(ZeroDivisionError) as caught:
            envs.apply(lambda env: 1 / env.gain)
        assert caught.value.__notes__ == ["in env 0"]
        with pytest.raises(shmvec.TransportError, match="cannot be pickled"):
            envs.apply(lambda env: (each for each in ()), indices=1)
        assert envs.apply(gain) == (0, 10, 20)


@FRONTS
def test_a_bad_index_sends_nothing(front):
    with front(counters(3), num_workers=0) as envs:
        for indices in ([0, 3], [0, -1], [0, 0], [True, False, True], [0, 1.0], "0", 2**70, 1.5):
            with pytest.raises(ValueError, match=r"no env|twice|integers"):
                envs.apply(setattr, "gain", 2, indices=indices)
        with pytest.raises(TypeError, match="function"):
            envs.apply("gain")
        assert envs.apply(gain) == (1, 1, 1)


def test_functions_that_are_defined_after_the_start(tmp_path, context):
    source = """
        import dataclasses, envs, shmvec
        class Mine(envs.Counter):
            pass
        def level(env):
            return "stale"
        if __name__ == "__main__":
            with shmvec.ShmVectorEnv([Mine], context=sys.argv[1]) as vector:
                @dataclasses.dataclass
                class Later:
                    value: int
                def level(env, later):
                    return isinstance(env, Mine), LEVEL, later
                for LEVEL in (1, 2):
                    assert vector.apply(level, Later(5)) == ((True, LEVEL, Later(5)),)
    """
    run_script(tmp_path, source, context)


def test_a_restarted_env_gets_the_latest_call_of_each_function(tmp_path):
    with vector(counters(2, tmp_path), max_restarts=1) as envs:
        envs.reset()
        for level in range(3):
            envs.apply(lambda env, level=level: env.note(f"lambda{level}"), persist=True)
            envs.apply(partial(note, event=f"partial{level}"), persist=True)
            envs.apply(operator.methodcaller("note", f"method{level}"), persist=True)
        envs.apply(lambda env: env.note("other"), persist=True)
        envs.apply(note, "elsewhere", indices=0, persist=True)
        envs.apply(lambda env: env.note("fleeting"))
        envs.step(action_for("segfault", 1, 2))
    after = events(tmp_path, 1)[events(tmp_path, 1).index("step") + 1 :]
    assert after[:6] == ["build", "lambda2", "partial2", "method2", "other", "close"]


def update(env, settings=(), **more):
    for name, value in dict(settings, **more).items():
        setattr(env, name, value)
        env.note(f"{name}={value}")


class Adjustable(Counter):
    def adjust(self, name, value):
        update(self, {name: value})


@pytest.mark.parametrize(
    "call",
    [
        lambda name, value: (Adjustable.adjust, name, value),
        lambda name, value: (update, {name: value}),
        lambda name, value: (partial(update, **{name: value}),),
        lambda name, value: (operator.methodcaller("adjust", name, value),),
    ],
)
def test_each_setting_of_one_function_returns_with_its_latest_value(call, tmp_path):
    with vector([partial(Adjustable, 0, tmp_path)], max_restarts=1) as envs:
        envs.reset()
        for level in range(3):
            envs.apply(*call("a", level), persist=True)
            envs.apply(*call("b", f"level{level}"), persist=True)
            envs.apply(setattr, f"c{level}", level, persist=True)
        envs.step(action_for("segfault", 0, 1))
        assert [envs.get_attr(f"c{level}") for level in range(3)] == [(0,), (1,), (2,)]
    after = events(tmp_path, 0)[events(tmp_path, 0).index("step") + 1 :]
    assert after[:4] == ["build", "a=2", "b=level2", "close"]


def test_a_renewed_env_of_the_manager_gets_it_too():
    with manager(counters(1), max_retry=2, retry_waiting_time=0) as envs:
        envs.apply(setattr, "gain", 3, persist=True)
        assert envs.step({0: action_for("segfault", 0, 1)[0]})[0].truncated
        assert envs.apply(gain) == (3,)  # it waits for the reset


def test_busy_envs_are_refused_and_the_others_results_stay():
    slow = action_for("slow", 0, 2)
    with shmvec.AsyncPool(counters(3)) as pool:
        pool.async_reset()
        pool.recv()
        pool.send(slow, [0, 1])
        with pytest.raises(ValueError, match="env 1 is busy"):
            pool.apply(setattr, "gain", 2, indices=[2, 1])
        assert pool.apply(gain, indices=2) == (1,)
        with pytest.raises(KeyError):
            pool.apply(lambda env: {}[0], indices=2)
        assert pool.pending == 2 and pool.recv(count=2)[1].tolist() == [1, 1]
    with manager(counters(2), wait_num=1) as envs:
        assert list(envs.step(dict(enumerate(slow)))) == [1]
        with pytest.raises(ValueError, match="env 0 is busy"):
            envs.apply(setattr, "gain", 2)
        assert envs.apply(gain, indices=1) == (1,) and list(envs.step({})) == [0]
    with vector(counters(2)) as envs:
        envs.call_async("gain")
        with pytest.raises(AlreadyPendingCallError):
            envs.apply(gain)
        assert envs.call_wait() == (1, 1)


def test_options_for_each_env():
    with vector(counters(3)) as envs:
        infos = envs.reset(options=[{"level": 4}, None, {"level": 6}])[1]
        assert infos["options"]["level"].tolist() == [4, 0, 6]
        assert infos["_options"].tolist() == [True, False, True]
        with pytest.raises(ValueError, match="2 options for 3 envs"):
            envs.reset(options=[{}, {}])
        with pytest.raises(TypeError, match=r"options\[1\]"):
            envs.reset(options=({}, "hard", {}))
        assert envs.stats()["resets"].tolist() == [1, 1, 1]
    with shmvec.AsyncPool(counters(3), 2) as pool:
        pool.async_reset(options=[{"level": 2}, {"level": 0}], env_ids=[2, 0])
        infos = pool.recv()[4]
        assert infos["options"]["level"].tolist() == infos["env_id"].tolist()


class Sleepy(gymnasium.Wrapper):
    """Keeps its own account of the time."""

    def __init__(self, step=0.0, every=1, reset=0.0, length=10**6):
        super().__init__(Counter(length=length))
        self.pauses, self.every, self.slept = (step, reset), every, [0, 0]

    def pause(self, which):
        start = time.perf_counter()
        time.sleep(self.pauses[which])
        self.slept[which] += time.perf_counter() - start

    def step(self, action):
        if self.env.steps % self.every == self.every - 1:
            self.pause(0)
        return self.env.step(action)

    def reset(self, **arguments):
        self.pause(1)
        return self.env.reset(**arguments)


@pytest.mark.parametrize(("mode", "steps"), [("NextStep", 10), ("SameStep", 12)])
def test_stats_count_what_the_envs_did(mode, steps):
    env_fns = [partial(Sleepy, step=0.02), partial(Sleepy, reset=0.05, length=5), Counter]
    with vector(env_fns, autoreset_mode=mode, max_restarts=1) as envs:
        envs.reset()
        for step in range(12):
            envs.step(action_for("segfault", 2, 3) * (step == 11))
        stats, slept = envs.stats(), envs.apply(lambda env: env.slept, indices=[0, 1])
    assert stats["steps"].tolist() == [12, steps, 11]
    assert stats["episodes"].tolist() == [0, 2, 0]
    assert stats["restarts"].tolist() == [0, 0, 1]
    assert stats["resets"][:2].tolist() == [1, 3]
    assert stats["step_seconds"][0] >= 0.999 * slept[0][0] >= 0.2
    assert stats["reset_seconds"][1] >= 0.999 * slept[1][1] >= 0.1
    assert stats["step_seconds"].argmax() == 0 and stats["reset_seconds"].argmax() == 1
    assert envs.stats()["steps"] is not stats["steps"]


class Spiky(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pause=0.1):
        self.pause = pause

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if action:
            time.sleep(self.pause)
        return 0, 0.0, False, False, {}


def test_sampling_does_not_miss_a_rare_slow_step():
    with shmvec.AsyncPool([Spiky], num_workers=0) as pool:
        pool.async_reset()
        for step in range(6001):
            pool.recv()
            pool.send([int(step % 2000 == 1999)], [0])
        stats = pool.stats()
    assert stats["steps"] == [6000] and stats["step_seconds"] >= 3 * 0.08


def test_a_sampled_env_that_turns_slow_is_timed_again():
    with vector([partial(Spiky, pause=0.002)], num_workers=0) as envs:
        envs.reset()
        start, quick = time.monotonic(), np.zeros(1, int)
        for _ in range(50_000):
            envs.step(quick)
        before = envs.stats()["step_seconds"][0]
        assert 0 < before < time.monotonic() - start
        start = time.monotonic()
        for _ in range(160):
            envs.step([1])
        after = envs.stats()["step_seconds"][0]
        assert 100 * 0.002 <= after - before < time.monotonic() - start
