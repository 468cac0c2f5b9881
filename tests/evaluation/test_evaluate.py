"""evaluate equals a plain loop over the seeds."""

import dataclasses
import itertools
import math
import os
import random
import re
import sys
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
import worlds
from envs import SPACES, Counter, Sampler, Steady, push_right
from support import assert_same

import shmvec

cartpole = partial(gymnasium.make, "CartPole-v1", max_episode_steps=50)
SEEDS = [*range(20, 0, -1), 3, 3]


def lean(observations):
    return (observations[:, 2] > 0).astype(int)


def plain_loop(make, policy, seeds, max_steps=None):
    env, rows = make(), []
    for seed in seeds:
        observation, total = env.reset(seed=seed)[0], 0.0
        for length in itertools.count(1):
            observation, reward, terminated, truncated, info = env.step(policy(observation, length))
            total += reward
            if terminated or truncated or length == max_steps:
                break
        rows.append((seed, total, length, terminated, info))
    *arrays, infos = zip(*rows, strict=True)
    return *map(np.array, arrays), list(infos)


@pytest.mark.parametrize("max_steps", [None, 1, 40])
@pytest.mark.parametrize(
    "options",
    [{"num_envs": 1}, {"num_envs": 5, "caller_steps": True}, {"num_envs": 99}, {"num_workers": 0}],
)
def test_any_number_of_envs(options, max_steps):
    want = plain_loop(cartpole, lambda each, _: lean(each[None])[0], SEEDS, max_steps)
    got = shmvec.evaluate(cartpole, lean, np.array(SEEDS), max_steps=max_steps, **options)
    assert_same(dataclasses.astuple(got), want)
    assert max_steps == 1 or 0 < got.terminated.sum() < len(SEEDS)


def test_nested_spaces_and_final_infos(context):
    make = partial(Sampler, SPACES["nested"])
    got = shmvec.evaluate(make, lambda each: each, range(9), num_envs=4, context=context)
    want = plain_loop(make, lambda each, _: each, range(9))
    assert_same(dataclasses.astuple(got)[:4], want[:4])
    assert [info["luck"] for info in got.final_infos] == [info["luck"] for info in want[4]]


def test_a_recurrent_policy():
    memory = np.zeros(3, int)

    def policy(observations, env_ids, starts):
        memory[env_ids[starts]] = 0
        memory[env_ids] += 1
        return lean(observations) ^ (memory[env_ids] % 5 == 0)

    got = shmvec.evaluate(cartpole, policy, SEEDS, num_envs=3, recurrent=True)
    want = plain_loop(cartpole, lambda each, step: lean(each[None])[0] ^ (step % 5 == 0), SEEDS)
    assert_same(dataclasses.astuple(got), want)


class Flaky(gymnasium.Wrapper):
    """Fails once each in three episodes: in a reset, in the middle, and at the cut."""

    def __init__(self, folder, fail):
        super().__init__(cartpole())
        self.folder, self.fail = folder, fail

    def strike(self):
        mark = self.folder / str(self.seed)
        if {4: 0, 9: 5, 15: 20}.get(self.seed) == self.steps and not mark.exists():
            mark.touch()
            self.fail()

    def reset(self, *, seed=None, options=None):
        self.seed, self.steps = seed, 0
        self.strike()
        return self.env.reset(seed=seed)

    def step(self, action):
        self.steps += 1
        self.strike()
        return self.env.step(action)


@pytest.mark.parametrize("fail", [partial(os._exit, 1), partial(divmod, 1, 0)])
@pytest.mark.parametrize("workers", [1, None])
def test_a_lost_episode_runs_again(tmp_path, fail, workers):
    options = {"num_envs": 3, "max_steps": 20, "num_workers": workers, "max_restarts": 3}
    got = shmvec.evaluate(partial(Flaky, tmp_path, fail), lean, SEEDS, **options)
    want = plain_loop(cartpole, lambda each, _: lean(each[None])[0], SEEDS, 20)
    assert_same(dataclasses.astuple(got), want)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("seed", [20, 19])
@pytest.mark.parametrize("call", range(1, 60, 6))
def test_the_check_of_the_seeds_survives_a_restart(call, seed, tmp_path):
    class Once(gymnasium.Wrapper):
        """The env that gets `seed` fails in its nth call from then on."""

        calls = -math.inf

        def reset(self, *, seed=None, options=None):
            self.calls = max(self.calls, 0) if seed == marked else self.calls
            return self.strike() or self.env.reset(seed=seed)

        def step(self, action):
            return self.strike() or self.env.step(action)

        def strike(self):
            self.calls += 1
            if self.calls == call and not (tmp_path / "struck").exists():
                (tmp_path / "struck").touch()
                raise KeyError

    marked, options = seed, {"num_envs": 2, "max_steps": 20, "max_restarts": 2}
    got = shmvec.evaluate(lambda: Once(cartpole()), lean, SEEDS, **options)
    want = plain_loop(cartpole, lambda each, _: lean(each[None])[0], SEEDS, 20)
    assert_same(dataclasses.astuple(got), want)
    assert (tmp_path / "struck").exists()


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize(
    ("make", "place", "calls"),
    [
        (worlds.Deaf, "observation differs after the reset", 0),
        (worlds.Fickle, "observation differs after the reset", 0),
        (worlds.normalised, "observation differs after the reset", 0),
        (worlds.Warming, "observation differs at step 1", 9),
        (worlds.Slippery, "observation differs at step 6", 14),
        (lambda: gymnasium.wrappers.NormalizeReward(worlds.Walk()), "reward differs at step 1", 9),
    ],
)
def test_an_env_that_depends_on_more_than_its_seed_is_refused_early(make, place, calls, num_envs):
    def policy(observations):
        batches.append(observations)
        return push_right(observations)

    batches = []
    with pytest.raises(ValueError, match=rf"(?s){place}.*EpisodicLifeEnv.*check_seeds=False"):
        shmvec.evaluate(make, policy, range(48), num_envs=num_envs)
    assert len(batches) <= (calls if num_envs > 1 else worlds.LENGTH)
    assert len(shmvec.evaluate(make, policy, range(4), check_seeds=False).returns) == 4


def test_envs_that_differ_from_each_other_or_share_a_world_are_refused():
    with pytest.raises(ValueError, match="step 1 when its actions are repeated"):
        shmvec.evaluate(worlds.Heavy, push_right, range(2))
    with pytest.raises(ValueError, match="num_workers"):
        shmvec.evaluate(worlds.Tenant, push_right, range(4), num_workers=1)


def test_envs_that_drive_one_outside_simulator_are_told_to_run_alone(tmp_path):
    class Remote(worlds.Walk):
        def stride(self, action):
            with (tmp_path / "simulator").open("ab") as file:
                file.write(b".")
                return file.tell()

        def start(self):
            (tmp_path / "simulator").write_bytes(b"")
            return 0.0

    with pytest.raises(ValueError, match="num_envs=1"):
        shmvec.evaluate(Remote, push_right, range(8), num_envs=4)
    assert set(shmvec.evaluate(Remote, push_right, range(8), num_envs=1).returns) == {56}


@pytest.mark.parametrize("max_steps", [None, 10**6])
def test_an_episode_that_never_ends_is_reported_once(max_steps, monkeypatch, caplog):
    def policy(observations):
        time.sleep(0.01)
        if next(calls) == 60:
            raise KeyboardInterrupt
        return idle(observations)

    calls = itertools.count()
    monkeypatch.setattr("shmvec.evaluation.run.LONG_EPISODE_SECONDS", 0.1)
    with pytest.raises(KeyboardInterrupt):
        shmvec.evaluate(Steady, policy, [7, 8], max_steps=max_steps)
    reports = re.findall("seed [78] has not ended after .* pass max_steps", caplog.text)
    assert len(reports) == len(caplog.records) == (max_steps is None)


def test_a_fixed_start_passes_and_the_policy_sees_no_step_of_the_check():
    def policy(observations):
        rows.append(len(observations))
        return push_right(observations)

    rows = []
    assert shmvec.evaluate(worlds.Fixed, policy, range(9), num_envs=4).returns.tolist() == [21] * 9
    assert sum(rows) == 9 * worlds.LENGTH


@pytest.mark.parametrize("num_envs", [1, 3])
def test_the_global_generators_follow_from_the_episodes_seed(num_envs):
    def seeded(seed):
        random.seed(seed), np.random.seed(seed)
        return plain_loop(worlds.Dicey, lambda *_: 1, [seed])[1][0]

    seeds = [0, 1, 2, 3, 100, 101, 0]
    got = shmvec.evaluate(worlds.Dicey, push_right, seeds, num_envs=num_envs)
    assert got.returns.tolist() == list(map(seeded, seeds))


def test_the_callers_generators_are_left_alone():
    np.random.seed(5)
    shmvec.evaluate(worlds.Walk, push_right, range(3), num_workers=0)
    assert np.random.random() == np.random.RandomState(5).random()


def test_errors_close_the_envs():
    with pytest.raises(KeyError, match="joint"):
        shmvec.evaluate(partial(Counter, faults={"step": "raise"}), idle, [0], max_restarts=2)
    with pytest.raises(ValueError, match="length 1, expected 2"):
        shmvec.evaluate(cartpole, lambda each: [0], [0, 1])


def idle(observations):
    return np.zeros(len(observations), int)


def test_vector_rewards_no_seeds_and_huge_seeds():
    make = partial(Steady, reward=[1, 2])
    got = shmvec.evaluate(make, idle, [2**70, 0], max_steps=3, reward_shape=2)
    assert got.returns.tolist() == [[3, 6]] * 2 and got.seeds.tolist() == [2**70, 0]
    assert shmvec.evaluate(make, idle, []).returns.shape == (0,)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"seeds": 10}, TypeError, r"range\(10\)"),
        ({"seeds": [0, None]}, ValueError, r"seeds\[1\]"),
        ({"seeds": [-1]}, ValueError, r"seeds\[0\]"),
        ({"seeds": itertools.count()}, ValueError, "at most"),
        ({"num_envs": 0}, ValueError, "num_envs"),
        ({"max_steps": 0}, ValueError, "max_steps"),
        ({"policy": None}, TypeError, "policy"),
        ({"workers": 2}, TypeError, "evaluate.. has no option 'workers'"),
        ({"env_fn": "CartPole-v1"}, TypeError, "env_fn must"),
        ({"policy": lambda each: (lean(each), None)}, ValueError, "as predict"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        shmvec.evaluate(**{"env_fn": cartpole, "policy": lean, "seeds": [0]} | arguments)


@pytest.mark.posix("pseudo-terminals")
def test_a_progress_bar_only_on_a_terminal(capfd, monkeypatch):
    import pexpect

    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    shmvec.evaluate(cartpole, lean, [0])
    assert capfd.readouterr() == ("", "")
    source = (
        "import gymnasium, shmvec; "
        "shmvec.evaluate(lambda: gymnasium.make('CartPole-v1'), lambda o: [0] * len(o), [0])"
    )
    assert b"evaluating" in pexpect.run(f'{sys.executable} -c "{source}"')


class Tiring(gymnasium.Wrapper):
    """Its rewards count the steps of all episodes. It fails once, in its second episode."""

    def __init__(self, mark):
        super().__init__(cartpole())
        self.mark, self.steps = mark, 0

    def reset(self, *, seed=None, options=None):
        if self.steps and not self.mark.exists():
            self.mark.touch()
            raise OSError("the simulator has gone")
        return self.env.reset(seed=seed)

    def step(self, action):
        self.steps += 1
        observation, _, *rest = self.env.step(action)
        return observation, self.steps, *rest


def test_the_check_finds_state_that_outlasts_a_reset_when_a_new_env_repeats(tmp_path):
    with pytest.raises(ValueError, match="reward differs at step 1 when its actions are repeated"):
        shmvec.evaluate(partial(Tiring, tmp_path / "mark"), lean, [0], max_restarts=1)
    assert (tmp_path / "mark").exists()


def test_a_policy_gets_the_rows_if_it_asks_for_them():
    def by_position(observations, rows):
        assert rows.starts.tolist() == (rows.steps == 0).tolist()
        return rows.trials % 2

    def by_keyword(observations, *, rows):
        return by_position(observations, rows)

    def with_default(observations, action=1):
        return np.full(len(observations), action)

    def lengths(policy):
        return shmvec.evaluate(cartpole, policy, [4, 4], num_envs=2).lengths.tolist()

    left, right = lengths(partial(with_default, action=0))[0], lengths(with_default)[0]
    assert left != right and lengths(by_position) == lengths(by_keyword) == [left, right]
