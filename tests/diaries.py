"""Envs that keep their own diaries, which a recording must equal."""

import numpy as np
import pytest
from envs import SPACES, Sampler
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array
from support import assert_same

from shmvec.recording import Recorder, read_episodes

NESTED = spaces.Dict(
    {
        "camera.left": spaces.Box(0, 255, (6, 5, 3), np.uint8),
        "arm": spaces.Tuple(
            [SPACES["discrete"], spaces.Dict(q=spaces.Box(-np.inf, np.arange(3.0), dtype=float))]
        ),
        "say": spaces.Text(5, min_length=0, charset="aé😀 "),
    }
)
STORABLE = {k: v for k, v in SPACES.items() if k not in ("empty", "text", "one_of", "nested")}
STORABLE |= {"nested": NESTED, "text": NESTED["say"]}
STORABLE["bytes"] = spaces.Tuple([spaces.Box(0, 255, s, np.uint8) for s in [(128,), (7, 7, 3)]])
STORABLE["long_tuple"] = spaces.Tuple([spaces.Discrete(2 + i) for i in range(12)])
STORABLE["blackjack"] = spaces.Tuple([spaces.Discrete(n) for n in (32, 11, 2)])
STORABLE["cameras"] = spaces.Dict(
    rgb=spaces.Box(0, 255, (40, 36, 3), np.uint8), mask=spaces.Box(0, 1, (3, 2), np.bool_)
)
STORABLE["flags"] = spaces.Box(0, 1, (5,), np.bool_)

layouts = pytest.mark.parametrize("layout", ["steps", "episodes"])


class Diarist(Sampler):
    def __init__(self, space):
        super().__init__(space)
        self.diary = []

    def reset(self, **arguments):
        observation, _ = super().reset(**arguments)
        self.diary.append({"observations": [observation], "actions": [], "rewards": []})
        return observation, {}

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        for key, value in {
            "observations": observation,
            "actions": action,
            "rewards": reward,
        }.items():
            self.diary[-1][key].append(value)
        self.diary[-1]["flags"] = terminated, truncated
        return observation, reward, terminated, truncated, {}


def record(envs, path, steps=40, **options):
    """With masked resets at random. Returns each env's diary."""
    random = np.random.default_rng(0)
    with Recorder(envs, path, **options) as recorder:
        recorder.action_space.seed(0)
        recorder.reset(seed=0)
        for _ in range(steps):
            _, _, terminated, truncated, _ = recorder.step(recorder.action_space.sample())
            mask = random.random(envs.num_envs) < 0.05
            if envs.autoreset_mode == AutoresetMode.DISABLED:
                mask |= terminated | truncated
            if mask.any():
                recorder.reset(options={"reset_mask": mask})
        return envs.get_attr("diary")


def check(path, space, diaries):
    def batch(values):
        return concatenate(space, values, create_empty_array(space, len(values)))

    episodes = sorted(read_episodes(path), key=lambda e: [*map(int, e.id.split("-")[1:])])
    pages = [page for diary in diaries for page in diary if page["rewards"]]
    for episode, page in zip(episodes, pages, strict=True):
        assert_same(episode.observations, batch(page["observations"]))
        assert_same(episode.actions, batch(page["actions"]))
        assert_same(episode.rewards, np.array(page["rewards"]))
        flags = (*page["flags"], False) if any(page["flags"]) else (False, True, True)
        assert_same((episode.terminated, episode.truncated, episode.unfinished), flags)
    return episodes
