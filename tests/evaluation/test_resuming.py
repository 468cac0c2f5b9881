"""Stored trials count only if they repeat, and harmless edits do not stop them from counting."""

import collections
import json
import pickle
import random
import shutil
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import worlds
from envs import SPACES, Sampler
from suites_of_tasks import (
    GAINS,
    TRIALS,
    Reach,
    camera,
    check_equal,
    diary,
    fields,
    in_chunks,
    suite,
    tasks,
    toward,
    write_down,
)
from support import assert_same

import shmvec
from shmvec import Trial

REMEDIES = r".*another folder.*check_resume=False"


class Near:
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, env):
        return abs(env.gap).max() < self.limit


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*.*") if file.name != ".lock"}


def keep_lines(folder, count):
    """Leaves the folder as a kill would have, after `count` trials."""
    lines = (file := folder / "trials.jsonl").read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(lines[:count]) + lines[count][:30])


def forget_checks(folder):
    (folder / "checks.jsonl").unlink()


def refused(run, folder, finding):
    before = contents(folder)
    with pytest.raises(ValueError, match=finding + REMEDIES) as caught:
        run()
    assert contents(folder) == before and caught.value.partial.tasks == []


def right(observations, rows):
    return np.ones(len(rows), int)


def walks(make, policy=right, **options):
    trials = [Trial("walk", seed) for seed in range(6)]
    return shmvec.evaluate_suite({"walk": make}, policy, trials, **{"num_envs": 3} | options)


@pytest.mark.parametrize("options", [{}, {"check_seeds": False, "num_workers": 1}], ids=str)
@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({"policy": lambda o, rows: np.clip(2.9 * o, -1, 1)}, "the policy's action at step"),
        ({"policy": lambda o, rows: toward(o)[:, :1]}, "the policy's action at step 0"),
        ({"named": tasks() | {"door": partial(Reach, 0.11)}}, "observation differs at step 1"),
        ({"success": Near(0.3)}, "the episode succeeds after .* where the first run"),
        ({"success": Near(0.1)}, "the episode goes on after .* where the first run succeeds"),
    ],
    ids=["weights", "shape", "env", "looser", "stricter"],
)
def test_a_change_is_refused_and_named(change, finding, finished, options, tmp_path):
    run = partial(suite, **{"out": tmp_path, "success": Near(0.2), "videos": "all"} | options)
    run()
    if not finished:
        keep_lines(tmp_path, 11)
    refused(partial(run, **change), tmp_path, finding)
    check_equal(run())
    assert len(run(**change, check_resume=False).returns) == len(TRIALS)


def test_a_changed_camera_or_reward_is_refused(tmp_path):
    def darker(env, observation):
        return camera(env, observation) | {"image": env.render() // 2}

    run = partial(suite, policy=in_chunks(4), chunk=4, observe=camera, out=tmp_path)
    run()
    refused(partial(run, observe=darker), tmp_path, r"observation\['image'\] differs at step 4")

    class Costly(Reach):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward - 1, *rest

    refused(partial(run, tasks() | {"push": partial(Costly, 0.04)}), tmp_path, "reward differs")


def test_a_threshold_that_tips_one_trial_of_many_is_found(tmp_path):
    def beyond(limit):
        return lambda env: env.world["steps"] == worlds.LENGTH and env.world["place"] > limit

    trials = [Trial(0, seed) for seed in range(40)]
    run = partial(shmvec.evaluate_suite, {0: worlds.Walk}, right, trials, num_envs=4, out=tmp_path)
    places = np.sort(run(success=beyond(6.5)).returns - 21) / 6 + 6
    below, above = places[places < 6.5][-1], places[places > 6.5][0]
    refused(partial(run, success=beyond(below - 1e-6)), tmp_path, "succeeds after 6 steps")
    refused(partial(run, success=beyond(above + 1e-6)), tmp_path, "terminates after 6 steps")
    assert len((tmp_path / "checks.jsonl").read_text().splitlines()) == 3


class Drift(gymnasium.Env):
    """Stays where its seed has put it, for `length` steps without a reward."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=3):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.state = np.array([np.random.default_rng(seed).random(), 0])
        return self.state, {}

    def step(self, action):
        self.state[1] += 1
        return self.state, 0.0, self.state[1] == self.length, False, {}


def test_a_threshold_is_found_where_all_returns_are_equal(tmp_path):
    def beyond(limit):
        return lambda env: env.state[1] == 3 and env.state[0] > limit

    trials = [Trial(0, seed) for seed in range(60)]
    run = partial(shmvec.evaluate_suite, {0: Drift}, right, trials, num_envs=1, out=tmp_path)
    run(success=beyond(0.5))
    refused(partial(run, success=beyond(0.45)), tmp_path, "succeeds after 3 steps")
    refused(partial(run, success=beyond(0.55)), tmp_path, "terminates after 3 steps")


def test_trials_that_were_added_without_a_check_are_checked_later(tmp_path):
    (run := partial(suite, out=tmp_path))()
    # The trial that is added must be one whose scores depend on the policy, so none of "stuck".
    lines = (file := tmp_path / "trials.jsonl").read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(line for line in lines if json.loads(line)["trial"] != 0))
    run(policy=lambda o, rows: 0.9 * toward(o), check_resume=False)
    refused(run, tmp_path, "where the stored trial")


@pytest.mark.parametrize("options", [{}, {"num_envs": 1}, {"batch_size": 2}, {"num_workers": 0}])
def test_harmless_edits_resume_for_two_more_trials_of_each_task(options, tmp_path):
    def rewritten(env):
        """Whether the point is at its goal."""
        return all(abs(env.gap) < 0.2)

    def rounding(observations, rows):
        return toward(observations).astype(np.float16)

    suite(out=(out := tmp_path / "out"), success=Near(0.2), **options)
    named = tasks(partial(write_down, tmp_path / "diary"))
    before = contents(out)
    check_equal(suite(named, rounding, out=out, success=rewritten, **options))
    resets = collections.Counter(gain for _, _, gain, _ in diary(tmp_path / "diary", "reset"))
    assert resets == dict.fromkeys(map(str, GAINS.values()), 2) and contents(out) == before


def test_a_recurrent_policy_is_asked_in_order_with_its_rows(tmp_path):
    def recurrent(decay):
        def policy(observations, rows):
            memory[rows.env_ids[rows.starts]] = 0
            memory[rows.env_ids] = decay * memory[rows.env_ids] + observations
            return np.tanh(memory[rows.env_ids] + np.sin(rows.trials + rows.steps)[:, None])

        memory = np.full((3, 2), np.nan)
        return policy

    first = suite(policy=recurrent(0.5), out=tmp_path)
    keep_lines(tmp_path, 9)
    assert_same(fields(suite(policy=recurrent(0.5), out=tmp_path, num_envs=2)), fields(first))
    refused(partial(suite, policy=recurrent(0.6), out=tmp_path), tmp_path, "action at step 1")


SAMPLERS = {
    "numpy": lambda chance: lambda o, rows: (np.random.random(len(rows)) < chance).astype(int),
    "random": lambda chance: lambda o, rows: [int(random.random() < chance) for _ in o],
    "rejection": lambda chance: (
        lambda o, rows: (np.random.beta(0.1 + o[:, 0], 0.1 + o[:, 0]) < chance).astype(int)
    ),
}


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_a_policy_that_samples_resumes_unless_it_has_changed(sampler, batch_size, tmp_path, caplog):
    run = partial(walks, worlds.Walk, out=tmp_path, batch_size=batch_size)
    first = run(sampler(0.9))
    np.random.seed(1), random.seed(1)
    assert_same(fields(run(sampler(0.9))), fields(first))
    assert np.random.random() == np.random.RandomState(1).random()
    assert random.random() == random.Random(1).random() and not caplog.text
    refused(partial(run, sampler(0.1)), tmp_path, "the policy's action")


@pytest.mark.parametrize("length", [300, 3000])
def test_a_policy_that_samples_is_asked_about_the_whole_trial(length, tmp_path):
    def policy(late, observations, rows):
        chance = np.where(observations[:, 1] > 0.9 * length, late, 0.5)
        return (np.random.random(len(rows)) < chance).astype(int)

    run = partial(walks, partial(Drift, length), out=tmp_path)
    assert_same(fields(run(partial(policy, 0.9))), fields(run(partial(policy, 0.9))))
    refused(partial(run, partial(policy, 0.1)), tmp_path, "the policy's action")


@pytest.mark.parametrize("noise", [0, 0.1])
def test_another_thread_may_draw_from_the_global_generators(noise, tmp_path):
    def draw():
        while not stop.wait(0.002):
            drawn.append(np.random.random())

    def policy(gain, observations, rows):
        time.sleep(0)
        errors = np.random.normal(0, noise, observations.shape) if noise else 0
        return gain * toward(observations) + errors

    stop, drawn = threading.Event(), []
    (thread := threading.Thread(target=draw)).start()
    try:
        first = suite(policy=partial(policy, 1), out=tmp_path)
        assert_same(fields(suite(policy=partial(policy, 1), out=tmp_path)), fields(first))
        refused(partial(suite, policy=partial(policy, 0.9), out=tmp_path), tmp_path, "action")
    finally:
        stop.set(), thread.join()
    assert len(set(drawn)) > 0.9 * len(drawn)


def test_a_folder_changes_no_score_of_a_policy_that_samples(tmp_path):
    def scores(**options):
        def policy(observations, rows):
            assert len(rows) == 3
            return SAMPLERS["numpy"](0.5)(observations, rows)

        np.random.seed(0)
        return fields(walks(worlds.Walk, policy, batch_size=3, check_seeds=False, **options))

    assert_same(scores(out=tmp_path), scores())


def test_a_policy_that_builds_its_network_at_the_first_call(tmp_path):
    def lazy():
        def policy(observations, rows):
            weights[:] = weights or [np.random.random(100)]
            return toward(observations) + np.random.normal(0, 0.1, observations.shape)

        weights = []
        return policy

    first = suite(policy=lazy(), out=tmp_path)
    assert_same(fields(suite(policy=lazy(), out=tmp_path)), fields(first))


def test_a_policy_with_a_generator_of_its_own_is_refused_with_that_cause(tmp_path):
    def policy(observations, rows):
        return np.random.default_rng().uniform(-1, 1, observations.shape)

    (run := partial(suite, policy=policy, out=tmp_path))()
    refused(run, tmp_path, "random numbers that follow neither")


@pytest.mark.parametrize("name", SPACES)
def test_every_space_resumes(name, tmp_path):
    space, trials = SPACES[name], [Trial(0, seed) for seed in range(3)]
    run = partial(shmvec.evaluate_suite, {0: partial(Sampler, space)}, lambda o, rows: o, trials)
    first = run(out=tmp_path, max_steps=4)
    assert_same(run(out=tmp_path, max_steps=4).returns, first.returns)


@pytest.mark.parametrize("check_resume", [True, False])
@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("make", [worlds.Deaf, worlds.Warming])
def test_a_task_that_has_not_passed_the_seed_check_gets_it(make, finished, check_resume, tmp_path):
    walks(make, out=tmp_path, check_seeds=False)
    if not finished:
        keep_lines(tmp_path, 3)
    for _ in range(2):
        with pytest.raises(ValueError, match="depends on its seed alone"):
            walks(make, out=tmp_path, check_resume=check_resume)


@pytest.mark.parametrize("has_traces", [False, True])
def test_stored_trials_that_repeat_in_their_order_do_not_pass_for_the_seed_check(
    has_traces, tmp_path
):
    def run(**options):
        trials = [Trial("walk", 0), Trial("walk", 1)]
        tasks = {"walk": worlds.Warming}
        return shmvec.evaluate_suite(tasks, right, trials, num_envs=1, out=tmp_path, **options)

    run(check_seeds=False)
    if not has_traces:
        forget_checks(tmp_path)
    with pytest.raises(ValueError, match="depends on its seed alone"):
        run()


class SeededOnce(Drift):
    """Takes its seed in the constructor."""

    def __init__(self):
        self.length, self.random = 3, np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=self.random.integers(1000))


class DrawnAtBuild(Drift):
    def __init__(self):
        self.length, self.reward = 3, np.random.default_rng().random()

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.reward, *rest


@pytest.mark.parametrize("check_resume", [True, False])
@pytest.mark.parametrize("make", [SeededOnce, DrawnAtBuild])
def test_a_late_seed_check_finds_what_a_timely_one_does(make, check_resume, tmp_path):
    walks(make, out=tmp_path, check_seeds=False, num_envs=1)
    with pytest.raises(
        ValueError, match=r"depends on its seed alone|does not follow from the seed"
    ):
        walks(make, out=tmp_path, check_resume=check_resume)


def test_the_folder_remembers_which_tasks_have_passed(tmp_path):
    suite(out=(out := tmp_path / "out"), check_seeds=False)
    suite(out=out)
    named = tasks(partial(write_down, tmp_path / "diary"))
    keep_lines(out, len(TRIALS) - 1)
    check_equal(suite(named, out=out, check_resume=False))
    assert len(diary(tmp_path / "diary", "reset")) == 1


def test_without_the_seed_check_an_unrepeatable_env_still_has_its_policy_checked(tmp_path, caplog):
    class Unseeded(Drift):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    run = partial(walks, Unseeded, out=tmp_path, check_seeds=False)
    assert_same(fields(run()), fields(run()))
    assert "a change of the env cannot be seen" in caplog.text
    refused(partial(run, lambda o, rows: 0 * right(o, rows)), tmp_path, "action at step 0 is 0")


def test_an_env_that_fails_in_the_check_is_tried_again_and_never_recorded(tmp_path):
    def on(event, env):
        if event == "step" and env.steps == 3 and not (mark := tmp_path / str(env.gain)).exists():
            mark.touch()
            raise KeyError

    suite(out=(out := tmp_path / "out"))
    with pytest.raises(KeyError) as caught:
        suite(tasks(on), out=out, on_error="record", num_envs=1)
    assert "check_resume=False" in caught.value.__notes__[-1]
    check_equal(suite(tasks(on), out=out, max_restarts=1))


# Folders that released versions have written.


def released(name, tmp_path):
    return shutil.copytree(Path(__file__).with_name(name), tmp_path / "out")


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_released_format_resumes_and_is_checked(name, tmp_path):
    run = partial(suite, policy=in_chunks(4), chunk=4, out=(out := released(name, tmp_path)))
    stored = (out / "trials.jsonl").read_bytes()
    refused(partial(run, policy=lambda o, rows: 0.9 * in_chunks(4)(o)), out, "is run again")
    with pytest.raises(ValueError, match="its trials setting"):
        run(trials=[*TRIALS[:-2], Trial("stuck", 7, {"gap": [0.1, 0.1]}), TRIALS[0]])
    check_equal(run(tasks(partial(write_down, tmp_path / "diary"))), chunk=4)
    # Two more trials for each task, and one reset without a step for its seed check.
    assert len(diary(tmp_path / "diary", "reset")) <= len(TRIALS) - 3 + 3 * len(GAINS)
    assert (out / "trials.jsonl").read_bytes().startswith(stored)
    assert json.loads((out / "settings.json").read_text())["format"] == 2
    check_equal(run(), chunk=4)


def test_format_1_resumes_without_its_digests_of_code(tmp_path):
    trials = [Trial("door", seed, {"hook": lambda: None}) for seed in range(3)]
    options = {"chunk": 4, "observe": camera, "success": Near(0.2)}
    result = suite(None, in_chunks(4), trials, out=released("format-1-code", tmp_path), **options)
    check_equal(result, trials=trials, chunk=4)


def test_scores_alone_cannot_refuse_a_policy_that_samples(tmp_path, caplog):
    run = partial(walks, worlds.Walk, out=tmp_path)
    first = run(SAMPLERS["numpy"](0.9))
    forget_checks(tmp_path)
    assert_same(fields(run(SAMPLERS["numpy"](0.9))), fields(first))
    assert "has only the scores of task 'walk'" in caplog.text
    caplog.clear()
    run(SAMPLERS["numpy"](0.1))  # it must not become the folder's policy
    assert_same(fields(run(SAMPLERS["numpy"](0.9))), fields(first))
    assert caplog.text.count("has only the scores") == 2


class Chaos(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(0, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        return np.random.default_rng(seed).random(1), {}

    def step(self, action):
        return 3.9 * action * (1 - action), action[0], False, False, {}


@pytest.mark.parametrize("has_traces", [True, False])
def test_rounding_that_a_chaotic_env_amplifies_is_no_change(has_traces, tmp_path):
    run = partial(walks, Chaos, out=tmp_path, max_steps=200)
    first = run(lambda observations, rows: observations)
    if not has_traces:
        forget_checks(tmp_path)
    assert_same(fields(run(lambda observations, rows: observations + 1e-7)), fields(first))


def test_chaos_excuses_no_return_far_from_all_stored_ones(tmp_path):
    run = partial(walks, Chaos, out=tmp_path, max_steps=2000)
    run(lambda observations, rows: 0.01 + 0 * observations)
    forget_checks(tmp_path)
    refused(partial(run, lambda observations, rows: observations), tmp_path, "the stored trial")


def test_a_result_that_a_release_has_pickled_opens():
    result, trial = pickle.loads(Path(__file__).with_name("released.pickle").read_bytes())
    assert trial == Trial("pole", 1) and type(result) is shmvec.SuiteEvaluation
    assert result.lengths.tolist() == result.returns.tolist() == [5] and "pole" in str(result)
