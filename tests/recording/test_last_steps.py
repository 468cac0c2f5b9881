"""A recording keeps every step that was taken before a failure or an interrupt."""

import contextlib
import itertools
import os
import signal
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
from support import run_script, vector

import shmvec
from shmvec.recording import Dataset, Recorder


class Countdown(gymnasium.Env):
    """Step n has the observation and the reward n. The reset after `length` steps fails."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(9)

    def __init__(self, length=None, fail=None, seconds=0):
        self.length, self.fail, self.seconds = length, fail, seconds
        self.observation = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        is_second = self.observation[0] or shmvec.env_index() >= 3
        self.observation[0] = 0
        if self.fail and is_second:
            self.fail()
        return self.observation, {}

    def step(self, action):
        time.sleep(self.seconds)
        self.observation += 1
        count = int(self.observation[0])
        return self.observation, count, count == self.length, False, {"count": count}


def sevens(observations, rows):
    return np.full(len(rows), 7)


@pytest.mark.parametrize("layout", ["steps", "episodes"])
@pytest.mark.parametrize("in_rollout", [False, True])
@pytest.mark.parametrize(
    ("fail", "options"),
    [
        (partial(divmod, 1, 0), {}),
        (partial(divmod, 1, 0), {"num_workers": 0}),
        (partial(divmod, 1, 0), {"reset_ahead": True}),
        (partial(os._exit, 1), {}),
    ],
)
def test_a_failed_autoreset_costs_no_step(fail, options, in_rollout, layout, tmp_path):
    env_fns = [partial(Countdown, 3, fail, 0.02 * env) for env in range(2)]
    env_fns.append(partial(Countdown, None, None, 0.05))
    options = {"reset_ahead": env_fns} if "reset_ahead" in options else options
    inner = vector(env_fns, autoreset_mode="SameStep", **options)
    with Recorder(inner, tmp_path, layout, infos=["count"]) as envs:
        envs.reset()
        with pytest.raises((ZeroDivisionError, shmvec.WorkerDiedError)):
            while not in_rollout:
                envs.step([7] * 3)
            envs.rollout(sevens, 9, batch_size=3)
    episodes = list(Dataset(tmp_path))
    assert sorted((each.terminated, each.unfinished) for each in episodes) == [
        (False, True),
        (True, False),
        (True, False),
    ]
    for each in episodes:
        counts = [1, 2, 3] if each.terminated or in_rollout else [1, 2]
        assert each.observations[:, 0].tolist() == [0, *counts] and set(each.actions) == {7}
        assert each.rewards.tolist() == each.infos["count"].tolist() == counts


@pytest.mark.posix("timers")
@pytest.mark.parametrize("way", ["two interrupts", "close in a handler"])
def test_an_interrupted_rollout_keeps_all_that_has_arrived(way, tmp_path):
    def policy(observations, rows):
        if rows.steps[0] == 2000:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.002, 0.002)
            signal.raise_signal(signal.SIGVTALRM)
        return sevens(observations, rows)

    def handler(number, frame):
        if way == "close in a handler":
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            envs.close()
        if next(presses) < 2:
            raise KeyboardInterrupt

    presses, before = itertools.count(), signal.signal(signal.SIGVTALRM, handler)
    try:
        with Recorder(vector([Countdown]), tmp_path) as envs:
            envs.reset()
            with contextlib.suppress(KeyboardInterrupt):
                try:
                    envs.rollout(policy, 4000)
                finally:
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    (episode,) = Dataset(tmp_path)
    assert episode.rewards.tolist() == list(range(1, 2001))


@pytest.mark.posix("SIGUSR1")
def test_a_step_that_a_closing_handler_kept_from_being_stored_is_not_returned(tmp_path):
    class Closing(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            if (result := self.env.step(actions))[1][0] == 3:
                signal.raise_signal(signal.SIGUSR1)
            return result

    before = signal.signal(signal.SIGUSR1, lambda *_: envs.close())
    try:
        envs = Recorder(Closing(vector([Countdown])), tmp_path)
        envs.reset(), envs.step([7]), envs.step([7])
        with pytest.raises(Exception, match="closed"):
            envs.step([7])
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert Dataset(tmp_path)[0].rewards.tolist() == [1, 2]


@pytest.mark.posix("SIGINT")
def test_ctrl_c_while_one_recorder_closes_at_exit_spares_the_other(tmp_path):
    source = """
        import os, signal, time, shmvec
        from envs import Counter
        from shmvec.recording import Recorder, files
        def slow_close(self, close=files.FileSeries.close):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)
            close(self)
        files.FileSeries.close = slow_close
        signal.signal(signal.SIGINT, signal.default_int_handler)
        vectors = [shmvec.ShmVectorEnv([Counter], context="fork") for _ in "ab"]
        recorders = [Recorder(envs, name) for envs, name in zip(vectors, "ab")]
        for envs in recorders:
            envs.reset()
            envs.step([0]), envs.step([0])
    """
    run_script(tmp_path, source, cwd=tmp_path)
    assert [Dataset(tmp_path / name).lengths.sum() for name in "ab"] == [2, 2]
