"""`rows.infos` in an evaluation: action masks, which cost nothing unless the policy reads them."""

import itertools
import os
import random
from functools import partial

import numpy as np
import pytest
from envs import Counter, push_right

import shmvec
from shmvec import Trial

TRIALS = [Trial("maze", seed) for seed in range(12)]


class Maze(Counter):
    """Only the action that the last info names gives a reward."""

    def __init__(self):
        super().__init__(length=6)

    def hinted(self, *result):
        self.hint = int(self.np_random.integers(5))
        return *result, {"hint": self.hint}

    def reset(self, *, seed=None, options=None):
        return self.hinted(super().reset(seed=seed)[0])

    def step(self, action):
        observation, _, *flags, _ = super().step(0)
        return self.hinted(observation, float(action == self.hint), *flags)


def following(observations, rows):
    rows.keep(ignored=observations)
    return rows.infos["hint"]


def sampling(observations, rows):
    return rows.infos["hint"] + (random.random() < 0.5) * (rows.steps == 0)


@pytest.mark.parametrize("num_workers", [None, 1, 0])
def test_the_infos_come_whenever_the_policy_begins_to_read_them(num_workers):
    def policy(observations, rows):
        return rows.infos["hint"] if rows.steps.max() > 2 else np.full(len(rows), 9)

    options = {"num_envs": 3, "num_workers": num_workers}
    assert set(shmvec.evaluate(Maze, following, range(12), **options).returns) == {6}
    result = shmvec.evaluate_suite({"maze": Maze}, policy, TRIALS, batch_size=1, **options)
    assert set(result.returns) == {3}


@pytest.mark.parametrize("policy", [following, sampling])
@pytest.mark.parametrize("observe", [None, lambda env, observation: observation[:2]])
def test_a_policy_that_reads_infos_is_checked_with_them(policy, observe, tmp_path):
    def run(policy):
        return shmvec.evaluate_suite({"maze": Maze}, policy, TRIALS, out=tmp_path, observe=observe)

    first = run(policy).returns
    assert first.min() >= 5 and run(policy).returns.tolist() == first.tolist()
    with pytest.raises(ValueError, match="the policy's action at step"):
        run(lambda observations, rows: policy(observations, rows) + 1)


def test_an_info_that_cannot_be_sent_does_no_harm(tmp_path):
    class Private(Maze):
        def hinted(self, *result):
            return *super().hinted(*result)[:-1], {"x": (x for x in "")} if self.steps < 6 else {}

    assert shmvec.evaluate(Private, push_right, range(3)).lengths.tolist() == [6] * 3
    for _ in "ab":
        result = shmvec.evaluate_suite(
            {"maze": Private}, lambda o, _: o[:, 1], TRIALS, out=tmp_path
        )
        assert set(result.lengths) == {6}


def test_an_info_that_is_not_read_never_leaves_its_worker():
    class Fatal:
        def __reduce__(self):
            os._exit(1)

    class Private(Maze):
        def hinted(self, *result):
            return *super().hinted(*result)[:-1], {"x": Fatal()} if self.steps < 6 else {}

    assert shmvec.evaluate(Private, push_right, range(3)).lengths.tolist() == [6] * 3


def test_a_policy_that_reads_infos_only_by_chance(tmp_path):
    def policy(observations, rows):
        return rows.infos["hint"] if random.random() < 0.1 else push_right(observations)

    for seed in range(6):
        random.seed(seed)
        run = partial(shmvec.evaluate_suite, {"maze": Maze}, policy, TRIALS, num_envs=2)
        first = run(out=tmp_path / str(seed)).returns.tolist()
        assert run(out=tmp_path / str(seed)).returns.tolist() == first


@pytest.mark.parametrize("stop", [7, 9])
def test_a_sampled_score_whose_trace_ctrl_c_has_cost_is_not_stored(stop, tmp_path):
    def stopping(observations, rows):
        if next(calls) == stop:
            raise KeyboardInterrupt
        return sampling(observations, rows)

    calls, run = itertools.count(1), partial(shmvec.evaluate_suite, out=tmp_path, num_envs=2)
    with pytest.raises(KeyboardInterrupt):
        run({"maze": Maze}, stopping, TRIALS, batch_size=2)
    assert not run({"maze": Maze}, lambda *both: sampling(*both) + 9, TRIALS).returns.any()


def test_a_worker_that_dies_when_it_is_asked_costs_no_trial(tmp_path):
    class Fatal:
        def __reduce__(self):
            if not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            return int, ()

    class Risky(Maze):
        def hinted(self, *result):
            *result, info = super().hinted(*result)
            return *result, info | {"fatal": Fatal()}

    result = shmvec.evaluate_suite({"maze": Risky}, following, TRIALS, num_envs=3, max_restarts=1)
    assert set(result.returns) == {6} and (tmp_path / "died").exists()


def test_infos_that_were_not_read_in_time_are_refused():
    seen = []
    shmvec.evaluate(Maze, lambda batch, rows: seen.append(rows) or push_right(batch), [0])
    with pytest.raises(RuntimeError, match="while the policy runs"):
        print(seen[0].infos)
