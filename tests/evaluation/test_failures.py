"""A failure in a suite is charged to its trial, and costs no other."""

import contextlib
import itertools
import os
import random
import time
from functools import partial

import numpy as np
import psutil
import pytest
from suites_of_tasks import (
    GAINS,
    TRIALS,
    camera,
    check_equal,
    diary,
    fields,
    in_chunks,
    plain_loop,
    suite,
    tasks,
    toward,
    write_down,
)
from support import assert_same, eventually

import shmvec

FAULTS = {
    "raise": (partial(divmod, 1, 0), ZeroDivisionError),
    "crash": (partial(os._exit, 3), shmvec.WorkerDiedError),
    "hang": (partial(time.sleep, 60), shmvec.EnvTimeoutError),
}
TIMEOUTS = {"step_timeout": 2, "reset_timeout": 2}


def strike(fault, when, seed, event, env):
    if event == when and env.gain == GAINS["push"] and env.seed == seed:
        FAULTS[fault][0]()


@pytest.mark.parametrize("seed", [0, 2])
@pytest.mark.parametrize("when", ["reset", "step"])
@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_names_its_trial(fault, when, seed):
    with pytest.raises(FAULTS[fault][1]) as caught:
        suite(tasks(partial(strike, fault, when, seed)), **TIMEOUTS)
    error, trial = caught.value, 3 * seed + 1
    assert (error.task, error.seed, error.trial) == ("push", seed, trial)
    assert f"in trial {trial} (task 'push', seed {seed})" in error.__notes__
    if kept := [TRIALS[each] for each in error.partial.trials]:
        check_equal(error.partial, trials=kept)
    # Some trial has ended before a task's third begins, but the first may be on a slow worker.
    assert trial not in error.partial.trials and (seed == 0 or kept)


@pytest.mark.parametrize(
    "options", [{}, {"num_envs": 9}, {"num_envs": 4, "num_workers": 2}], ids=str
)
@pytest.mark.parametrize("seed", [0, 2])
@pytest.mark.parametrize("when", ["reset", "step"])
@pytest.mark.parametrize("fault", ["raise", "crash"])
def test_a_recorded_error_is_no_success(fault, when, seed, options):
    named = tasks(partial(strike, fault, when, seed))
    result = suite(named, on_error="record", max_restarts=1, **options)
    trial = 3 * seed + 1
    assert list(result.errors) == [trial]
    assert type(result.errors[trial]) is FAULTS[fault][1] and result.errors[trial].seed == seed
    want = plain_loop()
    for column, blank in zip(want[1:], [np.nan, 0, False, False, {}], strict=True):
        column[trial] = blank
    assert_same(fields(result), want)
    assert str(result).splitlines()[0].endswith("errors") and "nan" not in str(result)


def test_the_first_reset_under_observe_has_a_time_limit():
    named = tasks(partial(strike, "hang", "reset", 0))
    options = {"chunk": 2, "observe": camera, "on_error": "record", "reset_timeout": 2}
    assert list(suite(named, in_chunks(2), TRIALS[:3], **options).errors) == [1]


@pytest.mark.parametrize("fault", ["raise", "crash"])
def test_a_task_that_cannot_be_built(fault):
    named = tasks(partial(strike, fault, "build", None))
    with pytest.raises(FAULTS[fault][1], match="task 'push'"):
        suite(named)
    assert list(suite(named, on_error="record").errors) == [1, 4, 7, 10]
    assert suite(named, trials=TRIALS[1:2], on_error="record").success_rates == {"push": 0}


def test_each_trial_has_max_restarts_of_its_own(tmp_path):
    def on(event, env):
        write_down(file := tmp_path / str(env.seed), event, env)
        if event == "step" and len(diary(file, "reset")) <= 2:
            raise KeyError

    options = {"trials": TRIALS[:12:3], "num_envs": 1, "check_seeds": False}
    check_equal(suite(tasks(on), max_restarts=2, **options), trials=TRIALS[:12:3])


def test_a_rebuilding_that_hangs_has_a_time_limit(tmp_path):
    def on(event, env):
        if event == "build" and (tmp_path / "struck").exists():
            time.sleep(60)
        if event == "step":
            (tmp_path / "struck").touch()
            raise KeyError

    with pytest.raises(shmvec.EnvTimeoutError, match="building it"):
        suite(tasks(on), trials=TRIALS[:1], max_restarts=1, step_timeout=0.5)


@pytest.mark.parametrize("options", [{"num_envs": 4}, {"num_envs": 6, "num_workers": 2}], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_faults_anywhere_change_no_result(seed, options, tmp_path):
    """Each place fails once: in building, in the check, or when the policy has killed a worker."""

    def on(event, env):
        write_down(tmp_path / "diary", event, env)
        place = f"{event} {env.gain} {env.seed} {env.steps}"
        dice = random.Random(f"{seed} {place}")
        if dice.random() < (0.01 if event == "step" else 0.2) and not (tmp_path / place).exists():
            (tmp_path / place).touch()
            FAULTS[dice.choice(["raise", "crash"])][0]()

    def policy(observations, rows):
        if next(calls) in (3, 20, 50, 90):
            pid = int(diary(tmp_path / "diary")[-1][1])
            with contextlib.suppress(psutil.NoSuchProcess):
                for worker in psutil.Process().children(recursive=True):
                    if worker.pid == pid:
                        worker.kill()
        return toward(observations)

    calls = itertools.count()
    check_equal(suite(tasks(on), policy, max_restarts=30, **options))
    assert len(list(tmp_path.iterdir())) > 4


@pytest.mark.parametrize("error", [KeyboardInterrupt, KeyError])
def test_trials_that_finish_while_the_policy_fails_are_kept(error, tmp_path):
    def on(event, env):
        if event == "step" and env.gain == GAINS["door"]:
            eventually((tmp_path / "called").exists)
        if event == "reset" and env.gain == GAINS["push"]:
            eventually((tmp_path / "sent").exists)

    def policy(observations, rows):
        if 1 not in rows.trials:
            (tmp_path / "sent").touch()
            return toward(observations)
        (tmp_path / "called").touch()
        time.sleep(1)
        raise error

    with pytest.raises(error) as caught:
        suite(tasks(on), policy, TRIALS[:2], max_steps=1, out=tmp_path)
    assert caught.value.partial.trials.tolist() == [0]
    assert len((tmp_path / "trials.jsonl").read_text().splitlines()) == 1
