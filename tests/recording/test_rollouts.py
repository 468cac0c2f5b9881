"""The recorder under rollouts, and beside restarts."""

import time
from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import SPACES, Counter, Scripted, action_for, counters
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from rolling import MODES, Uneven, still
from support import assert_same, vector

from shmvec.recording import Recorder, read_episodes

RAISE, EXIT, SLOW, BLOCK = (action_for(f, 0, 1)[0] for f in ("raise", "exit", "slow", "block"))


def as_lists(folder):
    fields = "observations", "actions", "rewards", "terminated", "truncated", "infos"
    episodes = sorted(read_episodes(folder), key=lambda each: each.id.split("-")[1:])
    return [[getattr(each, name) for name in fields] for each in episodes]


@MODES
@pytest.mark.parametrize("layout", ["steps", "episodes"])
@pytest.mark.parametrize("hurried", [False, True], ids=["at the end", "on the way"])
def test_the_recorder_stores_what_it_would_for_steps(hurried, layout, mode, tmp_path):
    space = spaces.Dict(camera=SPACES["nested"]["camera"], say=spaces.Text(4))
    env_fns = [partial(Uneven, space)] * 3
    drawn = [[space.sample() for _ in range(3)] for _ in range(20)]

    def actions(cells):
        each = [drawn[t][env] for t, env in cells]
        return concatenate(space, each, create_empty_array(space, len(each)))

    def policy(observations, rows):
        if hurried and (0, 5) in zip(rows.env_ids, rows.steps, strict=True):
            time.sleep(1.1)
        return actions(zip(rows.steps, rows.env_ids, strict=True))

    for name in ("steps", "rollout"):
        inner = vector(env_fns, autoreset_mode=mode)
        with Recorder(inner, tmp_path / name, layout, infos=["luck"]) as envs:
            envs.reset(seed=0)
            for _ in range(1 if hurried else 2):
                if name == "rollout":
                    envs.rollout(policy, 20, batch_size=1)
                for t in range(20 * (name == "steps")):
                    envs.step(actions((t, env) for env in range(3)))
            envs.step(actions((0, env) for env in range(3)))
    assert_same(as_lists(tmp_path / "rollout"), as_lists(tmp_path / "steps"))


def test_the_recorder_keeps_the_steps_before_an_error_and_no_lost_one(tmp_path):
    def policy(observations, rows):
        return [[0, 0, RAISE, 0, 0, 0][rows.steps[0]]]

    with Recorder(vector([Counter], max_restarts=1), tmp_path) as envs:
        envs.reset()
        with pytest.raises(IndexError):
            envs.rollout(policy, 10)
    assert [each.rewards.tolist() for each in read_episodes(tmp_path)] == [[1, 2], [1, 2]]


def test_a_rollout_that_ends_with_no_step_under_way_costs_the_recording_nothing(tmp_path):
    with Recorder(vector([Counter]), tmp_path) as envs:
        envs.reset()
        envs.rollout(still, 2)
        with pytest.raises(ValueError, match="steps"):
            envs.rollout(still, 0)
        with pytest.raises(IndexError):
            envs.rollout(lambda _, rows: [[0][rows.steps[0]]], 2)
        with pytest.raises(ValueError, match="the policy got"):
            envs.rollout(lambda *_: [], 2)
        envs.rollout(still, 2)
    assert [each.rewards.tolist() for each in read_episodes(tmp_path)] == [[1, 2, 3, 4, 5]]


def test_a_dropped_step_leaves_no_gap_inside_a_recorded_episode(tmp_path):
    def policy(observations, rows):
        return np.where(rows.env_ids == 0, SLOW, 0) + [0, 0, 0][rows.steps.max()]

    with Recorder(vector(counters(2)), tmp_path) as envs:
        envs.reset()
        with pytest.raises(IndexError):
            envs.rollout(policy, 9, batch_size=1)
        envs.rollout(still, 3)
    episodes = list(read_episodes(tmp_path))
    assert all((np.diff(each.observations[:, 1]) == 1).all() for each in episodes)
    assert [1, 2, 3, 4, 5, 6] in [each.rewards.tolist() for each in episodes]


def test_the_recorder_needs_shmvecs_own_vector_env(tmp_path):
    wrapped = gymnasium.wrappers.vector.ClipReward(vector([Counter]), 0, 1)
    with Recorder(wrapped, tmp_path) as envs, pytest.raises(TypeError, match="not a ClipReward"):
        envs.rollout(still, 1)


def test_an_envs_own_info_is_not_taken_for_a_restart(tmp_path):
    class Mimic(Scripted):
        def step(self, action):
            return 0, 1.0, False, True, {"restarted": True, "restart_cause": "a level's own"}

    with Recorder(vector([Mimic]), tmp_path) as envs:
        envs.reset()
        envs.step([0])
    assert [each.rewards.tolist() for each in read_episodes(tmp_path)] == [[1]]
