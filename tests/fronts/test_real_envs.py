import re
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from batching import check_side_by_side
from gymnasium.vector import AutoresetMode
from support import ROOT, check_parity, check_snapshots, vector

import shmvec
from shmvec.cli import main
from shmvec.recording import Dataset

IDS = [
    "CartPole-v1",
    "Blackjack-v1",
    "Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3",
    "HalfCheetah-v5",
    "Hopper-v5",
    "ale_py:ALE/Pong-v5",
    "minigrid:MiniGrid-GoToDoor-5x5-v0",
]
OBSTACLES = "minigrid:MiniGrid-Dynamic-Obstacles-8x8-v0"


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("env_id", IDS)
@pytest.mark.slow(keep=3)
def test_real_env(env_id, mode):
    env_fns = [partial(gymnasium.make, env_id, max_episode_steps=25)] * 3
    check_parity(env_fns, steps=60, autoreset_mode=mode, num_workers=2)


@pytest.mark.linux("snapshots")
@pytest.mark.parametrize("env_id", ["ale_py:ALE/Pong-v5", "HalfCheetah-v5", OBSTACLES])
def test_snapshots(env_id):
    check_snapshots(partial(gymnasium.make, env_id, max_episode_steps=40))


@pytest.mark.linux("snapshots")
@pytest.mark.slow
def test_planning_beats_random_actions():
    command = [sys.executable, ROOT / "examples/planning.py", "--steps", "48", "--rounds", "3"]
    chance, planned = map(float, re.findall(r"-?\d+", subprocess.check_output(command, text=True)))
    assert planned > chance + 30


def test_ales_own_vector_env():
    make = partial(gymnasium.make_vec, "ale_py:ALE/Breakout-v5", max_num_frames_per_episode=80)
    assert check_side_by_side([partial(make, 3), partial(make, 2)], steps=25) >= 5

    options = {"autoreset_mode": "SameStep", "max_num_frames_per_episode": 80}
    with shmvec.make_vec("ALE/Breakout-v5", 4, "vector_entry_point", **options) as envs:
        envs.reset(seed=[5, 1, 8, 2])
        found = envs.rollout(lambda _, rows: np.ones(len(rows), int), 25).transitions()
        before = envs.observations.copy()
        after, _ = envs.reset(options={"reset_mask": np.arange(4) == 0})
    assert (before == after).all((1, 2, 3)).tolist() == [False, True, True, True]
    # Each stack of frames goes on from the one before, at an episode's end too.
    assert found.truncations.sum() >= 4
    assert np.array_equal(found.observations[:, -1], found.next_observations[:, -2])


@pytest.mark.parametrize(
    ("name", "transport"), [("ALE/Pong-v5", "zero-copy"), ("MiniGrid-Empty-5x5-v0", "pickled")]
)
@pytest.mark.slow
def test_check_passes_them(name, transport, capsys):
    assert main(["check", name, "--steps", "20"]) == 0
    assert transport in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_that_is_killed_and_resumed_equals_one_that_is_not(tmp_path):
    def command(name):
        return [
            sys.executable,
            "-u",
            ROOT / "examples/checkpoint.py",
            tmp_path / name,
            "--steps",
            "2000",
        ]

    whole = subprocess.check_output(command("whole"), text=True).splitlines()
    with subprocess.Popen(command("killed"), stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 330 "))
        process.kill()
    resumed = subprocess.check_output(command("killed"), text=True).splitlines()
    assert 0 < len(resumed) < len(whole) and resumed == whole[-len(resumed) :]


@pytest.mark.parametrize("layout", ["steps", "episodes"])
def test_minigrids_missions_are_recorded_as_strings(layout, tmp_path):
    name = "MiniGrid-Fetch-5x5-N2-v0"
    options = ["--episodes", "2", "--seed", "3", "--layout", layout]
    assert main(["record", name, str(tmp_path), *options]) == 0
    dataset, env = Dataset(tmp_path), gymnasium.make(name)
    for episode in dataset:
        mission = env.reset(seed=3 + int(episode.id.split("-")[1]))[0]["mission"]
        assert episode.observations["mission"] == (mission,) * (len(episode) + 1)
        assert mission in dataset.observation_space["mission"]


@pytest.mark.linux("snapshots")
def test_all_copies_add_to_mujocos_log(tmp_path, monkeypatch):
    def diverge(env):
        env.unwrapped.data.qvel[:] = np.nan
        env.unwrapped.do_simulation(np.zeros(6), 1)

    monkeypatch.chdir(tmp_path)
    with vector([partial(gymnasium.make, "HalfCheetah-v5")] * 3, context="fork") as envs:
        envs.reset(seed=0)
        envs.restore(envs.snapshot(0), [1, 2])
        envs.apply(diverge)
    assert (tmp_path / "MUJOCO_LOG.TXT").read_text().count("unstable") == 3
