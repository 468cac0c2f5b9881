"""AsyncVectorEnv's interface, the worker settings and make_vec."""

import inspect
import itertools
import multiprocessing
import os
import pickle
import threading
import time
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from envs import SPACES, Counter, Sampler, Scripted, counters
from gymnasium import error, spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from support import assert_same, run_script, vector

import shmvec
from shmvec.system.resources import usable_cpus


def test_has_all_of_async_vector_env():
    theirs = list(inspect.signature(AsyncVectorEnv).parameters.values())
    ours = list(inspect.signature(shmvec.ShmVectorEnv).parameters.values())[: len(theirs)]
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]
    with closing(AsyncVectorEnv([Counter])) as original, vector([Counter]) as envs:
        assert {name for name in dir(original) if name[0] != "_"} <= set(dir(envs))
        assert envs.metadata == original.metadata
        assert envs.processes[0].is_alive()
    for process in original.processes:
        process.close()
    assert envs.closed and envs.processes[0].exitcode == 0


def test_attributes_and_rendering():
    env_fns = [partial(gymnasium.make, "FrozenLake-v1", render_mode="ansi")] * 2
    with vector(env_fns, num_workers=1) as envs, closing(SyncVectorEnv(env_fns)) as oracle:
        for each in (envs, oracle):
            each.reset(seed=3)
            each.set_attr("s", [1, 2])
            each.set_attr("novel", np.arange(2))
        assert_same(envs.render(), oracle.render())
        assert_same(envs.get_attr("novel"), oracle.get_attr("novel"))
        assert envs.call("has_wrapper_attr", name="s") == (True, True)
        assert envs.np_random_seed == (3, 4)
        assert envs.np_random[1].random() == oracle.np_random[1].random()
        assert envs.render_mode == "ansi"


def test_misuse_raises_gymnasiums_errors():
    with vector(counters(2, length=1), autoreset_mode=AutoresetMode.DISABLED) as envs:
        for wait in (envs.reset_wait, envs.step_wait, envs.call_wait):
            with pytest.raises(error.NoAsyncCallError):
                wait()
        envs.reset_async()
        for call in (envs.reset, partial(envs.step, [0, 0]), envs.render):
            with pytest.raises(error.AlreadyPendingCallError) as caught:
                call()
            assert caught.value.name == "reset"
        envs.reset_wait()
        envs.step([0, 0])
        for kind, call in [
            (AssertionError, lambda: envs.step([0, 0])),
            (ValueError, lambda: envs.call("step", 0)),
            (ValueError, lambda: envs.set_attr("gain", [1])),
            (ValueError, lambda: envs.reset(seed=[1])),
            (ValueError, lambda: envs.reset(seed=-5)),
            (TypeError, lambda: envs.reset(seed=1.5)),
            (TypeError, lambda: envs.reset(options={"reset_mask": [True, True]})),
            (TypeError, lambda: envs.reset(options={"reset_mask": np.ones(2)})),
            (ValueError, lambda: envs.reset(options={"reset_mask": np.zeros(2, bool)})),
            (shmvec.TransportError, lambda: envs.set_attr("gain", threading.Lock())),
        ]:
            with pytest.raises(kind):
                call()
        envs.reset_async()
        with pytest.warns(UserWarning, match="reset was pending"):
            envs.close()
    for call in (envs.reset, envs.reset_wait, partial(envs.step, [0, 0]), envs.render):
        with pytest.raises(error.ClosedEnvironmentError):
            call()


@pytest.mark.parametrize(
    "options",
    [
        {"worker": print},
        {"num_workers": -1},
        {"num_workers": 1.5},
        {"num_workers": "many"},
        {"max_concurrency": 0},
        {"max_restarts": None},
        {"step_timeout": 0},
        {"close_timeout": float("nan")},
        {"observation_mode": "other"},
        {"autoreset_mode": "other"},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        shmvec.ShmVectorEnv([Counter], **options)


def test_bad_factories():
    with pytest.raises(ValueError, match="number of envs"):
        shmvec.ShmVectorEnv([])
    with pytest.raises(TypeError, match=r"env_fns\[1\]"):
        shmvec.ShmVectorEnv([Counter, Counter()])
    with pytest.raises(TypeError, match="returned a NoneType"):
        shmvec.ShmVectorEnv([lambda: None])


def test_observation_modes():
    env_fns = [partial(Scripted, spaces.Box(0, high, (2,))) for high in (1, 2)]
    with pytest.raises(RuntimeError, match="env 1: observation space"):
        shmvec.ShmVectorEnv(env_fns)
    with vector(env_fns, observation_mode="different") as envs:
        assert envs.observation_space.high.tolist() == [[1, 1], [2, 2]]
    given = spaces.Box(0, 5, (2, 2)), spaces.Box(0, 5, (2,))
    with vector(env_fns, observation_mode=given) as envs:
        assert (envs.observation_space, envs.single_observation_space) == given
        assert envs.reset()[0] in given[0]
    with pytest.raises(RuntimeError, match="in shape or dtype"):
        shmvec.ShmVectorEnv([*env_fns, Counter], observation_mode="different")


class Nosy(Counter):
    def __init__(self):
        super().__init__()
        self.built_in, self.draw = os.getpid(), np.random.random()

    def step(self, action):
        start = time.monotonic()
        time.sleep(0.02)
        return *super().step(0)[:4], {"span": np.array([start, time.monotonic()])}


@pytest.mark.parametrize(
    ("options", "sizes", "local"),
    [
        ({}, [1] * 5, False),
        ({"num_workers": 2}, [3, 2], False),
        ({"num_workers": 0}, [5], True),
        ({"num_workers": 2, "caller_steps": True}, [2, 2, 1], True),
    ],
)
def test_packing(options, sizes, local):
    with vector([Nosy] * 5, **options) as envs:
        assert envs.get_attr("built_in") == envs.worker_pids
        assert [len(list(group)) for _, group in itertools.groupby(envs.worker_pids)] == sizes
        assert (os.getpid() in envs.worker_pids) == local


@pytest.mark.linux("sched_setaffinity")
def test_auto_follows_the_affinity_mask():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with vector([Counter] * 4, num_workers="auto") as envs:
            assert len(set(envs.worker_pids)) == 1
    finally:
        os.sched_setaffinity(0, allowed)


class Crowding(Counter):
    """Ends each step on the first CPU, so that a worker has reason to move to the caller's."""

    def step(self, action):
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(allowed)})
        os.sched_setaffinity(0, allowed)
        return *super().step(0)[:4], {"cpus": len(allowed)}


@pytest.mark.linux("sched_setaffinity")
def test_a_worker_that_moves_keeps_its_affinity_mask():
    allowed = os.sched_getaffinity(0)
    with vector([Crowding] * 2) as envs:
        envs.reset()
        os.sched_setaffinity(0, {max(allowed)})
        try:
            seen = {count for _ in range(500) for count in envs.step([0, 0])[4].get("cpus", ())}
        finally:
            os.sched_setaffinity(0, allowed)
    assert seen - {0} == {len(allowed)}


def test_max_concurrency():
    with vector([Nosy] * 6, max_concurrency=2) as envs:
        envs.reset()
        spans = envs.step([0] * 6)[4]["span"]
    assert max(((spans[:, 0] <= t) & (t < spans[:, 1])).sum() for t in spans[:, 0]) <= 2


@pytest.mark.slow(keep=1)
def test_global_random_streams_differ_and_repeat(context):
    draws = []
    for _ in range(2):
        np.random.seed(0)
        with vector([Nosy] * 2, context=context) as envs:
            draws.append(envs.get_attr("draw"))
    assert draws[0] == draws[1] and len(set(draws[0])) == 2
    assert np.random.random() == np.random.RandomState(0).random()


class Unpickled(Sampler):
    def step(self, action):
        pickle.dumps = pickle.loads = None
        return self.observation_space.sample(), 1.0, True, False, {"a": {"b": np.ones(2)}, "c": 1}


@pytest.mark.skipif(shmvec.system.platform.PORTABLE, reason="the portable wait is a byte in a pipe")
def test_a_numeric_step_has_no_pickle_and_no_write(monkeypatch):
    space = spaces.Dict(a=SPACES["vector"], b=spaces.Tuple([spaces.Dict(c=SPACES["discrete"])]))
    with vector([partial(Unpickled, space)] * 2, autoreset_mode="SameStep") as envs:
        envs.reset()
        everyone = [psutil.Process(pid) for pid in (os.getpid(), *envs.worker_pids)]
        before = [process.io_counters().write_count for process in everyone]
        with monkeypatch.context() as patch:
            patch.setattr(pickle, "dumps", None)
            patch.setattr(pickle, "loads", None)
            for _ in range(50):
                envs.step(envs.action_space.sample())
        assert [process.io_counters().write_count for process in everyone] == before


def test_a_factory_may_hold_a_multiprocessing_event(context):
    event = multiprocessing.get_context(context).Event()
    with vector([lambda: event.set() or Counter()], context=context):
        assert event.is_set()


def test_make_vec():
    arguments = {
        "num_envs": 3,
        "wrappers": [gymnasium.wrappers.TimeAwareObservation],
        "vector_kwargs": {"autoreset_mode": AutoresetMode.SAME_STEP},
        "max_episode_steps": 2,
        "g": 3.0,
    }
    with (
        closing(shmvec.make_vec("Pendulum-v1", **arguments)) as envs,
        closing(shmvec.make_vec(envs.spec)) as again,
        closing(
            gymnasium.make_vec("Pendulum-v1", vectorization_mode="sync", **arguments)
        ) as oracle,
    ):
        assert len(set(envs.worker_pids)) == min(3, usable_cpus())
        results = [
            [each.reset(seed=0)] + [each.step(np.ones((3, 1))) for _ in range(3)]
            for each in (envs, again, oracle)
        ]
    assert_same(results[0], results[2])
    assert_same(results[1], results[2])
    with pytest.raises(error.NameNotFound, match="CartPole"):
        shmvec.make_vec("CartPol-v1")


def test_classes_and_ids_defined_in_the_script(tmp_path, context):
    source = """
        import enum, gymnasium, shmvec
        from envs import Counter

        if __name__ == "__main__":
            class Gait(enum.Enum):
                WALK = 1
            class Tripped(Exception):
                pass
            class Walker(Counter):
                def reset(self, **arguments):
                    return super().reset(**arguments)[0], {"gait": Gait.WALK}
                def step(self, action):
                    raise Tripped(self.gain is Gait.WALK)

            gymnasium.register("Walker-v0", Walker)
            envs = shmvec.ShmVectorEnv([lambda: gymnasium.make("Walker-v0")], context=sys.argv[1])
            assert envs.reset()[1]["gait"][0] is Gait.WALK
            envs.set_attr("gain", Gait.WALK)
            try:
                envs.step([0])
            except Tripped as error:
                print(error)
    """
    assert run_script(tmp_path, source, context) == "True\n"


@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.Wrapper], ids=["same", "wrapped"])
@pytest.mark.posix("fork")
def test_factories_that_share_an_instance(wrap):
    env = Counter()
    for num_workers in (0, 1):
        with pytest.raises(ValueError, match="env 0 and env 1 are the same Counter"):
            vector([lambda: wrap(env)] * 2, num_workers=num_workers, context="fork")
    with vector([lambda: wrap(env)] * 2, context="fork") as envs:
        assert envs.reset(seed=3)[0][:, 0].tolist() == [3, 4]


class Bare(Counter):
    metadata = None


def test_an_env_without_metadata():
    with vector([Bare]) as envs:
        assert envs.metadata == {"autoreset_mode": AutoresetMode.NEXT_STEP}


def test_make_vec_points_to_vector_kwargs():
    with pytest.raises(TypeError, match=r"vector_kwargs=\{'num_workers': 2\}"):
        shmvec.make_vec("CartPole-v1", 2, num_workers=2)


def test_a_call_that_fails_in_every_env_is_reported_once(caplog):
    with vector(counters()) as envs:
        with pytest.raises(AttributeError):
            envs.call("typo")
        envs.reset(), envs.step([0] * 4)
        with pytest.raises(TypeError):
            envs.close("1")
    assert not caplog.records and not any(each.is_alive() for each in envs.processes)
