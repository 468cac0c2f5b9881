"""Recording rollouts that end on a total of steps."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from envs import counters
from rolling import MODES, Masked, allowed, plain_loop, still
from support import vector

from shmvec.recording import Dataset, Recorder


@MODES
def test_a_recording_has_each_transition_once(mode, tmp_path):
    count = 0
    with Recorder(vector([Masked] * 3, autoreset_mode=mode), tmp_path) as envs:
        envs.reset(seed=0)
        for number in range(30):
            count += envs.rollout(allowed, 9, total_steps=1 + number % 9).valid.sum()
            with pytest.raises(ValueError, match="total_steps is 28"):
                envs.rollout(allowed, 9, total_steps=28)
    episodes = sorted(Dataset(tmp_path), key=lambda each: [*map(int, each.id.split("-")[-2:])])
    assert sum(len(each.rewards) for each in episodes) == count
    assert sum(each.unfinished for each in episodes) <= 3
    loops = [plain_loop(Masked(), env, env) for env in range(3)]
    for episode in episodes:
        loop = loops[int(episode.id.split("-")[-2])]
        assert episode.rewards.tolist() == [next(loop)[2] for _ in episode.rewards]


def test_a_recorder_may_be_closed_while_another_thread_is_in_its_rollout(tmp_path):
    for attempt in range(8):
        with ThreadPoolExecutor(1) as thread:
            with Recorder(vector(counters(length=50)), tmp_path / str(attempt)) as envs:
                envs.reset()
                coming = thread.submit(envs.rollout, still, 10**5, total_steps=3 * 10**5)
                time.sleep(0.02 * attempt)
            assert coming.exception()
    for episode in Dataset(tmp_path):
        assert episode.observations[:, 1].tolist() == list(range(len(episode.rewards) + 1))
