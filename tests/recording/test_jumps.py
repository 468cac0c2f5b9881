"""A recording never joins the histories before and after a restore or a set_state."""

import gymnasium
import pytest
from model_fronts import STEPS, Ledger
from support import vector

from shmvec.recording import Dataset, Recorder


def set_steps(env, steps):
    env.steps = steps
    return env.observe()


def histories(path):
    episodes = sorted(Dataset(path), key=lambda each: each.id)
    return [(each.observations[:, STEPS].tolist(), each.unfinished) for each in episodes]


@pytest.mark.linux("snapshots")
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_restore_ends_the_episode_and_starts_another(mode, tmp_path):
    with Recorder(vector([Ledger], autoreset_mode=mode), tmp_path) as envs:
        envs.reset()
        envs.step([1])
        middle = envs.snapshot(0)
        envs.step([30])
        end = envs.snapshot(0)
        envs.restore(middle)
        envs.step([1])
        envs.unwrapped.restore(end)
        envs.rollout(lambda observations, rows: [1], 2)
    last = [0, 1] if mode == "NextStep" else [0, 1, 2]
    assert histories(tmp_path) == [([0, 1, 2], False), ([1, 2], True), (last, True)]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_set_state_does_the_same(is_wrapped, tmp_path):
    inner = vector([Ledger] * 2)
    wrapped = gymnasium.vector.VectorWrapper(inner) if is_wrapped else inner
    with Recorder(wrapped, tmp_path) as envs:
        envs.reset()
        envs.step([1, 1])
        envs.set_state(set_steps, [3], [0])
        envs.step([1, 1]), envs.step([1, 1])
    wanted = [[0, 1], [3, 4, 5][is_wrapped:], [0, 1, 2, 3]]
    assert histories(tmp_path) == [(each, True) for each in wanted]
