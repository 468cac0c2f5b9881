"""evaluate_suite equals a plain loop, keeps its tasks apart, and lets no env wait for another."""

import itertools
import os
import pickle
import re
import threading
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
import worlds
from envs import SPACES, Sampler, Steady
from gymnasium import spaces
from suites_of_tasks import (
    GAINS,
    TRIALS,
    Reach,
    camera,
    check_equal,
    diary,
    in_chunks,
    plain_loop,
    suite,
    tasks,
    toward,
    write_down,
)
from support import assert_same, eventually

import shmvec
from shmvec import Trial
from shmvec.evaluation.results import student_t, wilson_interval


@pytest.mark.parametrize("chunk", [None, 1, 8])
@pytest.mark.parametrize("max_steps", [None, 13])
@pytest.mark.parametrize(
    "options",
    [
        {"num_envs": 1},
        {"num_envs": 2},
        {"num_envs": 99},
        {"num_envs": 5, "num_workers": 2},
        {"num_envs": 4, "num_workers": 1, "caller_steps": True},
        {"num_workers": 0},
        {"batch_size": 2},
        {"batch_size": 3},
    ],
    ids=str,
)
def test_it_equals_a_plain_loop(options, max_steps, chunk):
    policy = in_chunks(chunk) if chunk else toward
    result = suite(policy=policy, max_steps=max_steps, chunk=chunk, **options)
    check_equal(result, max_steps=max_steps, chunk=chunk)
    assert result.tasks == [trial.task for trial in TRIALS] and not result.errors
    assert list(result.success_rates) == list(GAINS) and result.success_rates["stuck"] == 0.2


def test_every_start_method_and_a_function_for_success(context):
    options = {"success": lambda env: env.is_near(), "observe": camera, "context": context}
    check_equal(suite(policy=in_chunks(4), chunk=4, num_envs=2, **options), chunk=4)


def test_without_success_an_episode_runs_to_its_end():
    result = suite(success=None)
    assert result.successes is None and result.success_rates == {}
    assert_same(result.returns, plain_loop(success=False)[1])
    assert "success" not in str(result)


def test_the_rows_tell_the_policy_whose_observation_it_has():
    def policy(observations, rows):
        assert len(rows) == len(observations["task"]) and (np.diff(rows.env_ids) > 0).all()
        for row, trial in enumerate(rows.trials):
            assert observations["task"][row] == f"gain {GAINS[TRIALS[trial].task]}"
            assert observations["image"][row, 0, 0, 0] == 5 * rows.steps[row]
            assert rows.starts[row] == (rows.steps[row] == 0)
            seen[trial].append(rows.steps[row])
        return in_chunks(8)(observations)

    seen = [[] for _ in TRIALS]
    result = suite(policy=policy, chunk=8, observe=camera)
    assert seen == [list(range(0, length, 8)) for length in result.lengths]


def test_a_camera_renders_only_when_the_policy_looks(tmp_path):
    named = tasks(partial(write_down, file := tmp_path / "diary"))
    result = suite(named, in_chunks(8), chunk=8, observe=camera, check_seeds=False)
    assert len(diary(file, "render")) == np.ceil(result.lengths / 8).sum()
    assert len(diary(file, "step")) == result.lengths.sum()
    assert len(diary(file, "reset")) == len(TRIALS)


@pytest.mark.parametrize("name", ["nested", "text"])
def test_chunks_of_any_space(name):
    make, trials = partial(Sampler, SPACES[name]), [Trial(0, seed) for seed in range(3)]
    chunks = gymnasium.vector.utils.batch_space(SPACES[name], 2)

    def policy(observations, rows):
        return gymnasium.vector.utils.batch_space(chunks, len(rows)).sample()

    result = shmvec.evaluate_suite({0: make}, policy, trials, chunk=2, max_steps=1)
    assert result.lengths.tolist() == [1] * 3


def test_the_check_repeats_a_dict_of_actions_by_key():
    def make():
        space = spaces.Dict([("y", spaces.Box(-1, 1, ())), ("x", spaces.Box(-1, 1, ()))])
        return gymnasium.wrappers.TransformAction(Reach(), lambda a: [a["x"], a["y"]], space)

    def policy(observations, rows):
        return dict(zip("xy", toward(observations).T, strict=True))

    check_equal(suite({"door": make}, policy, TRIALS[:12:3]), trials=TRIALS[:12:3])


@pytest.mark.parametrize(("num_envs", "num_workers"), [(1, None), (2, None), (4, 2), (2, 1)])
def test_another_task_gets_a_new_process(num_envs, num_workers, tmp_path):
    named = tasks(partial(write_down, file := tmp_path / "diary"))
    check_equal(suite(named, num_envs=num_envs, num_workers=num_workers))
    lines = diary(file)
    assert len({line[1] for line in lines}) == len({line[1:3] for line in lines}) >= 3
    alive = list(itertools.accumulate({"build": 1, "close": -1}.get(each[0], 0) for each in lines))
    assert max(alive) <= num_envs and alive[-1] == 0
    assert num_envs > 1 or len(diary(file, "build")) == 3


def test_an_env_that_makes_way_is_closed_in_full(tmp_path, caplog):
    def on(event, env):
        if event == "close" and env.gain == GAINS["door"]:
            threading.Timer(0.2, (tmp_path / "written").touch).start()
            raise KeyError("the window")
        if event == "close" and env.gain == GAINS["push"]:
            assert (tmp_path / "written").exists()
            time.sleep(30)

    check_equal(suite(tasks(on), num_envs=1, close_timeout=1))
    assert "KeyError: 'the window'" in caplog.text and "did not exit within 1 s" in caplog.text


@pytest.mark.parametrize("slow", ["build", "reset", "step"])
def test_a_slow_env_holds_up_no_other(slow, tmp_path):
    """The door can only go on once all the other tasks' trials are in the folder."""

    def on(event, env):
        if event == slow and env.gain == GAINS["door"]:
            file = tmp_path / "trials.jsonl"
            eventually(lambda: file.exists() and len(file.read_text().splitlines()) >= others, 30)

    others = sum(trial.task != "door" for trial in TRIALS)
    check_equal(suite(tasks(on), num_envs=2, out=tmp_path))


def test_batches_of_a_fixed_size_and_without_timing():
    def batches(size):
        def policy(observations, rows):
            seen.append(rows.trials.tolist())
            return toward(observations)

        seen = []
        suite(tasks(lambda *_: time.sleep(os.urandom(1)[0] / 4e5)), policy, batch_size=size)
        return seen

    assert batches(3) == batches(3)
    sizes = list(map(len, batches(2)))
    assert max(sizes) == 2 and sizes[0] == 2


@pytest.mark.parametrize(
    ("attribute", "space", "what"),
    [
        ("observation_space", spaces.Box(0, 1, (3,), np.float64), "observation"),
        ("observation_space", spaces.Box(0, 1, (2,), np.float32), "observation"),
        ("action_space", spaces.Box(-2, 2, (2,), np.float32), "action"),
    ],
)
def test_unlike_spaces_name_their_tasks(attribute, space, what):
    named = tasks() | {"push": partial(Reach, on=lambda _, env: setattr(env, attribute, space))}
    with pytest.raises(ValueError, match=f"'door' and 'push' have unlike {what} spaces") as caught:
        suite(named, num_envs=1, on_error="record")
    assert caught.value.partial.tasks == ["door"] * 5


def test_tasks_may_differ_in_their_instructions():
    def make(longest):
        space = spaces.Dict(gap=Reach().observation_space, say=spaces.Text(longest))
        change = lambda gap: {"gap": gap, "say": "a" * longest}  # noqa: E731
        return gymnasium.wrappers.TransformObservation(Reach(), change, space)

    def policy(observations, rows):
        assert observations["say"] == tuple("a" * (2, 9)[trial] for trial in rows.trials)
        return toward(observations["gap"])

    named = {longest: partial(make, longest) for longest in (2, 9)}
    assert suite(named, policy, [(2, 0), (9, 0)]).successes.all()


def test_observe_decides_whether_tasks_are_alike():
    named = tasks() | {"push": partial(Reach, size=(8, 8))}
    with pytest.raises(ValueError, match=r"'door' and 'push' have unlike observation..image.. "):
        suite(named, in_chunks(2), chunk=2, observe=camera, num_envs=1)


@pytest.mark.parametrize("num_envs", [1, 2, 5])
@pytest.mark.parametrize("make", [worlds.Deaf, worlds.Slippery, worlds.Warming])
def test_each_task_has_its_seeds_checked(make, num_envs, tmp_path):
    def run(**options):
        trials = [Trial(task, seed) for task in named for seed in range(6)]
        policy = lambda observations, rows: [1] * len(rows)  # noqa: E731
        options |= {"num_envs": num_envs, "out": tmp_path, "on_error": "record"}
        return shmvec.evaluate_suite(named, policy, trials, **options)

    named = {"sound": worlds.Walk, "unsound": make}
    for _ in range(2):  # a second call does not take the first one's results for good
        with pytest.raises(ValueError, match=r"(?s)task 'unsound'.*check_seeds=False") as caught:
            run()
        assert "unsound" not in caught.value.partial.tasks
        assert not [file for file in tmp_path.glob("*.jsonl") if "unsound" in file.read_text()]
    assert len(run(check_seeds=False).returns) == 12


class Keyed(gymnasium.Wrapper):
    def __init__(self, gain, change):
        super().__init__(Reach(gain))
        self.change = change

    def step(self, action):
        *rest, info = self.env.step(action)
        return *rest, self.change(info["success"])


def test_a_task_without_the_key_is_no_rate_of_zero(caplog):
    with pytest.raises(ValueError, match=r"without the key 'sucess'.*\['success', 'gap'\]"):
        suite(success="sucess")
    assert "a trial has ended without the key 'sucess'" in caplog.text
    other = partial(Keyed, 0.1, lambda success: {"is_success": success})
    with pytest.raises(ValueError, match=r"task 'door'.*is_success"):
        suite(tasks() | {"door": other})


@pytest.mark.parametrize("value", [{"task": False}, (False, {}), np.nan, 0.3, None, "no"], ids=str)
def test_a_success_that_is_no_boolean(value):
    with pytest.raises(ValueError, match="a success must be True, False, 1 or 0"):
        suite(success=lambda env: value, on_error="record")


def test_a_key_that_only_comes_with_a_success():
    def sparse(success):
        return {"success": True} if success else {}

    named = {name: partial(Keyed, gain, sparse) for name, gain in GAINS.items()}
    assert_same(suite(named, trials=TRIALS[:9]).successes, plain_loop(TRIALS[:9])[4])


def test_the_table():
    named = {"[bold]a :smile:": tasks()["door"], "b\n": tasks()["stuck"], 3: tasks()["stuck"]}
    trials = [(name, np.int8(seed)) for name in named for seed in range(5)][:-4]
    result = pickle.loads(pickle.dumps(suite(named, trials=trials)))
    cells = [[cell.strip() for cell in line.split("|")] for line in str(result).splitlines()]
    assert cells[0] == ["task", "trials", "success", "95% CI", "return (95% CI)", "length"]
    assert cells[2][:4] == ["[bold]a :smile:", "5", "100.0%", "56.6% to 100.0%"]
    assert cells[3][:4] == ["'b\\n'", "5", "0.0%", "0.0% to 43.4%"]
    assert cells[-1][:3] == ["all", "11", "45.5%"]
    mean, margin = map(float, re.split(r" \+/- ", cells[2][4]))
    returns = result.returns[:5]
    assert mean == pytest.approx(returns.mean(), 1e-4)
    assert margin == pytest.approx(2.776 * returns.std(ddof=1) / 5**0.5, 0.05)


def test_the_intervals_agree_with_published_tables():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert list(map(student_t, [1, 6, 10, 120])) == pytest.approx([12.71, 2.447, 2.228, 1.98], 2e-3)


def test_no_trials_and_vector_rewards():
    assert suite(trials=[]).success_rates == {} and str(suite(trials=[]))
    policy = lambda observations, rows: np.zeros((len(rows), 2), int)  # noqa: E731
    options = {"max_steps": 3, "reward_shape": 2, "chunk": 2}
    result = shmvec.evaluate_suite({0: partial(Steady, reward=[1, 2])}, policy, [(0, 0)], **options)
    assert result.returns.tolist() == [[3, 6]] and "3, 6" in str(result)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"named": [Reach]}, TypeError, "tasks must be a dict"),
        ({"named": {"door": "Door-v0"}}, TypeError, r"tasks\['door'\] must be a function"),
        ({"named": {"door": list}, "trials": TRIALS[:1]}, TypeError, "a list, not an env"),
        ({"trials": [Trial("Door", 0)]}, ValueError, "'Door', but the tasks are 'door', 'push'"),
        ({"trials": [Trial("door", -1)]}, ValueError, r"trials\[0\].seed"),
        ({"trials": [Trial("door", 0, [1])]}, TypeError, r"trials\[0\].options"),
        ({"trials": range(3)}, TypeError, r"trials\[0\] must be a shmvec.Trial"),
        ({"trials": TRIALS[0]}, TypeError, "one for each episode"),
        ({"trials": itertools.repeat(TRIALS[0])}, ValueError, "at most"),
        ({"trials": [("door", 5, {"a": threading.Lock()})]}, TypeError, "task 'door', seed 5"),
        ({"policy": lambda observations: 0}, TypeError, r"policy\(observations, rows\)"),
        ({"chunk": 0}, ValueError, "chunk"),
        ({"chunk": 4}, ValueError, "must return 4 actions for each"),
        ({"batch_size": 4}, ValueError, "num_envs is 3"),
        ({"success": 1}, TypeError, "success"),
        ({"success": lambda env, info: 0}, TypeError, r"calls success\(env\)"),
        ({"observe": "camera"}, TypeError, "observe"),
        ({"observe": lambda env, observation: None}, TypeError, "observe, which is a NoneType"),
        ({"on_error": "skip"}, ValueError, "'raise' or 'record'"),
        ({"videos": True}, ValueError, "'failures' or 'all'"),
        ({"videos": "all"}, ValueError, "out="),
        ({"reset_ahead": True}, TypeError, "no option 'reset_ahead'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        suite(**arguments)
