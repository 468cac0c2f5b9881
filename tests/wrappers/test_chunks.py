"""ActionChunk equals its actions taken one by one."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from suites_of_tasks import Reach, camera
from support import assert_same, check_parity

from shmvec.spaces.inference import space_of
from shmvec.wrappers import ActionChunk


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_it_equals_single_steps_and_stops_at_the_end(name):
    plain, env = (gymnasium.make(name, max_episode_steps=17) for _ in range(2))
    env = gymnasium.make(ActionChunk(env, 5).spec)
    assert_same(env.reset(seed=1), plain.reset(seed=1))
    env.action_space.seed(0)
    ended = False
    while not ended:
        total = 0.0
        for action in (chunk := env.action_space.sample()):
            observation, reward, *flags, info = plain.step(action)
            total += reward
            if ended := any(flags):
                break
        assert_same(env.step(chunk), (observation, np.float64(total), *flags, info))


def test_observe_runs_once_for_each_chunk():
    events = []
    env = ActionChunk(Reach(on=lambda event, env: events.append(event)), 3, camera)
    env.reset(seed=0)
    assert env.step(np.zeros((3, 2)))[0] in env.observation_space
    assert events == ["build", "reset", "render", "step", "step", "step", "render"]
    with pytest.raises(ValueError, match="must have 3 actions, not 2"):
        env.step(np.zeros((2, 2)))
    assert len(events) == 7


def test_in_a_vector_env_and_for_gymnasiums_checker():
    check_parity([lambda: ActionChunk(Reach(), 8, camera)] * 3, steps=9)
    space = spaces.Box(-9, 9, (1,))
    env = ActionChunk(
        gymnasium.make("CartPole-v1"), 2, lambda env, o: o[:1], observation_space=space
    )
    with pytest.warns(UserWarning, match="different from the unwrapped"):
        check_env(env, skip_render_check=True)
    assert env.observation_space is space


@pytest.mark.parametrize("make", [partial(ActionChunk, k=0), partial(ActionChunk, k=2.0)])
def test_a_bad_length(make):
    with pytest.raises(ValueError, match="k must be an integer"):
        make(Reach())


def test_an_inferred_space_holds_its_example():
    example = {
        "z": np.zeros((2, 2, 3), np.uint8),
        "a": (np.array([True]), np.array([-3]), np.array(0.5, np.float32)),
        "instruction": "open the door",
    }
    space = space_of(example)
    assert example in space and list(space) == list(example)
    assert space["z"] == spaces.Box(0, 255, (2, 2, 3), np.uint8)
