import gc
import os
import re
import signal
import threading
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
import ray
from envs import SPACES, Counter, Sampler, events, program_pids
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from recording.test_endings import Witness, kept, taken
from support import assert_same, eventually, gone

from shmvec.cli import main
from shmvec.integrations.ray import collect
from shmvec.recording import read_episodes

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.timeout(120)]

SMALL = {"num_actors": 2, "envs_per_actor": 3, "fragment_length": 10, "seed": 0}


def constant(action=0):
    class Policy:
        def set_weights(self, weights):
            nonlocal action
            action = weights["action"][0]

        def __call__(self, observations, rows):
            return np.full(len(rows), action)

    return Policy()


def test_fragments_equal_a_local_rollout():
    env_fn = partial(gymnasium.make, "CartPole-v1")
    fragments = list(collect(env_fn, constant, total_steps=300, **SMALL))
    assert len(fragments) == 10 and {fragment.actor for fragment in fragments} == {0, 1}
    for actor in range(2):
        oracle = SyncVectorEnv([env_fn] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
        observations, _ = oracle.reset(seed=3 * actor)
        for fragment in (f for f in fragments if f.actor == actor):
            for t, actions in enumerate(fragment.actions):
                assert_same(fragment.observations[t], observations)
                observations, *outcome, infos = oracle.step(actions)
                columns = fragment.rewards, fragment.terminations, fragment.truncations
                assert_same([column[t] for column in columns], outcome)
                for env in np.flatnonzero(outcome[1]):
                    assert_same(fragment.final_observations[t, env], infos["final_obs"][env])
            assert_same(fragment.last_observations, observations)


def test_nested_spaces_and_a_short_last_fragment():
    fragments = list(collect(partial(Sampler, SPACES["nested"]), None, total_steps=36, **SMALL))
    assert sorted(f.observations["camera"].shape[:3] for f in fragments) == [
        (2, 3, 32),
        (10, 3, 32),
    ]
    assert isinstance(fragments[0].actions["say"][0][1, 2], str)


def test_weights_arrive_within_a_bounded_number_of_fragments():
    with collect(partial(gymnasium.make, "CartPole-v1"), constant, **SMALL) as fragments:
        assert next(fragments).policy_version == 0
        assert fragments.push_weights({"action": np.ones(1, int)}) == 1
        later = [next(fragments) for _ in range(20)]
    assert all((fragment.actions == fragment.policy_version).all() for fragment in later)
    assert sum(fragment.policy_version == 0 for fragment in later) <= 4


@pytest.mark.parametrize("method", ["build", "step"])
def test_an_envs_exception_names_its_actor_and_index(method):
    with pytest.raises(KeyError) as caught:
        list(collect(partial(Counter, faults={method: "raise"}), constant, **SMALL))
    assert re.search(r"in env \d", str(caught.value))  # they all fail, side by side
    assert caught.value.__notes__[-1].startswith("in actor")


def test_a_step_that_a_restart_has_lost_is_marked():
    def policy_fn():
        return lambda rows: [int(rows[0][1] == 2), 0]  # env 0 raises in its third step

    options = {"num_actors": 1, "envs_per_actor": 2, "vector_kwargs": {"max_restarts": 5}}
    (fragment,) = collect(Counter, policy_fn, total_steps=10, fragment_length=5, **options)
    assert fragment.restarted.T.tolist() == [[False, False, True, False, False], [False] * 5]
    assert (fragment.truncations == fragment.restarted).all()


def test_a_request_that_cannot_fit():
    with pytest.raises(ValueError, match="can hold 1 actors of 4 CPUs, not 2"):
        collect(Counter, constant, num_actors=2, cpus_per_actor=4)


@pytest.mark.parametrize("ending", ["exhausted", "abandoned", "killed"])
def test_nothing_is_left(ending, tmp_path):
    env_fn = partial(Counter, 0, tmp_path, programs=True)
    fragments = collect(env_fn, constant, envs_per_actor=1, fragment_length=5, total_steps=50)
    next(fragments)
    if ending == "exhausted":
        list(fragments)
    elif ending == "killed":
        ray.kill(fragments._posts[0].actor)
    else:
        del fragments
        gc.collect()
    eventually(lambda: all(map(gone, program_pids(tmp_path))))
    assert events(tmp_path, 0)[-2:] == ["close", "atexit"]


def test_a_lost_actor_starts_again_with_new_seeds_and_the_latest_weights():
    fragments = collect(Counter, constant, total_steps=30 * 12, **SMALL | {"num_actors": 1})
    fragments.push_weights({"action": [0]})
    seen = [next(fragments) for _ in range(3)]
    ray.kill(fragments._posts[0].actor, no_restart=False)
    seen += fragments
    starts = {tuple(fragment.observations[0, 0, :2]) for fragment in seen}
    assert len(seen) == len(starts) == 12 and len({seed for seed, _ in starts}) == 2
    assert {fragment.policy_version for fragment in seen} == {1}


@pytest.mark.parametrize("layout", ["steps", "episodes"])
def test_recording(layout, tmp_path):
    options = {"record_to": tmp_path, "record_options": {"layout": layout}, "total_steps": 200}
    fragments = list(collect(partial(Counter, length=7), constant, **options, **SMALL))
    assert {fragment.observations for fragment in fragments} == {None}
    episodes = list(read_episodes(tmp_path))
    assert sum(map(len, episodes)) == 200 and len(list(tmp_path.glob("env/run-*"))) == 2
    assert all(e.observations[:, 1].tolist() == list(range(len(e) + 1)) for e in episodes)


def test_the_record_command(tmp_path):
    assert (
        main(["record", "CartPole-v1", str(tmp_path), "--steps", "777", "--ray-actors", "2"]) == 0
    )
    assert sum(map(len, read_episodes(tmp_path))) == 777


@pytest.mark.slow
def test_the_record_command_loses_nothing_to_sigterm(tmp_path):
    class Slow(Witness):
        def reset(self, **arguments):
            os.chdir(tmp_path)
            return super().reset(**arguments)

        def step(self, action):
            time.sleep(0.05)  # a fragment would take longer than close() waits
            return super().step(action)

    def terminate():
        eventually(lambda: len(taken(tmp_path, 1)) > 10, 100)
        os.kill(os.getpid(), signal.SIGTERM)

    gymnasium.register("Slow-v0", Slow)
    (thread := threading.Thread(target=terminate)).start()
    options = [
        "--steps",
        "99999",
        "--num-envs",
        "2",
        "--seed",
        "0",
        "--ray-actors",
        "1",
        "--layout",
        "episodes",
    ]
    assert main(["record", "Slow-v0", str(tmp_path / "data"), *options]) == 128 + signal.SIGTERM
    thread.join()
    assert [kept(tmp_path, env) for env in (0, 1)] == [len(taken(tmp_path, env)) for env in (0, 1)]


@pytest.mark.parametrize(("vector_kwargs", "processes"), [({}, 3), ({"num_workers": "auto"}, 1)])
def test_each_env_has_a_process_unless_the_user_says_otherwise(vector_kwargs, processes):
    class Located(Counter):
        def step(self, action):
            return self.observe(), os.getpid(), False, False, {}

    options = {"envs_per_actor": 3, "fragment_length": 1, "vector_kwargs": vector_kwargs}
    with collect(Located, None, **options) as fragments:
        assert len(set(next(fragments).rewards[0])) == processes


def test_an_actors_workers_share_its_threads():
    class Threaded(Counter):
        def step(self, action):
            return self.observe(), int(os.environ["OMP_NUM_THREADS"]), False, False, {}

    options = {"cpus_per_actor": 4, "vector_kwargs": {"num_workers": 2}}
    with collect(Threaded, None, envs_per_actor=2, fragment_length=1, **options) as fragments:
        assert next(fragments).rewards.tolist() == [[2, 2]]


def test_an_actor_that_the_memory_monitor_kills_is_a_lost_actor(monkeypatch):
    """The monitor watches the whole machine, so here only its kill and its error are imitated."""
    make = partial(gymnasium.make, "CartPole-v1")
    with collect(make, None, envs_per_actor=2, fragment_length=5, total_steps=100) as fragments:
        steps, get = next(fragments).steps, ray.get

        def killed(reference):
            monkeypatch.setattr(ray, "get", get)
            ray.kill(fragments._posts[0].actor, no_restart=False)
            raise ray.exceptions.OutOfMemoryError("the node was running low on memory")

        monkeypatch.setattr(ray, "get", killed)
        assert steps + sum(fragment.steps for fragment in fragments) == 100
