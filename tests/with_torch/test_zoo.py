"""`python -m shmvec.integrations.zoo`, with the Zoo's own settings."""

import subprocess
import sys

import pandas
import pytest

pytestmark = pytest.mark.timeout(240)

# Runs the module as `-m` does, and counts the engine's rollouts.
COUNTING = """
import runpy
from shmvec.integrations.sb3 import ShmVecEnv
real = ShmVecEnv._rollout
def counted(self, *arguments):
    print("rollout of", self.apply(lambda env: type(env).__module__)[0])
    return real(self, *arguments)
ShmVecEnv._rollout = counted
runpy.run_module("shmvec.integrations.zoo", run_name="__main__")
"""


def python(folder, *arguments):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0 and "slower loop" not in result.stderr, result.stderr
    return result.stdout


def train(folder, arguments):
    return python(folder, "-c", COUNTING, "--num-threads", "1", *arguments.split())


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("algorithm", "env", "more", "rolls"),
    [
        (
            "ppo",
            "BreakoutNoFrameskip-v4",
            "--eval-freq -1 -params n_envs:2 n_steps:32",
            "sb3.atari",
        ),
        ("a2c", "Acrobot-v1", "--eval-freq 160 --eval-episodes 1 --vec-env subproc", "monitor"),
        ("trpo", "CartPole-v1", "--save-freq 100 -P -params n_steps:64", "monitor"),
        ("ars", "CartPole-v1", "-params n_envs:2", None),
        ("dqn", "CartPole-v1", "", None),
    ],
)
def test_the_zoo_trains_and_then_plays_its_model(algorithm, env, more, rolls, tmp_path):
    chosen = f"--algo {algorithm} --env {env}"
    output = train(tmp_path, f"{chosen} -n 256 {more}")
    assert f"{rolls}\n" in output if rolls else "rollout of" not in output
    enjoy = f"-m rl_zoo3.enjoy {chosen} -f logs -n 20 --no-render"
    assert f"{env}.zip" in python(tmp_path, *enjoy.split())


def test_a_search_on_two_threads(tmp_path):
    search = "-optimize --n-trials 2 --n-jobs 2 --no-optim-plots --eval-episodes 1 --seed 0"
    # A model's first rollout goes in lockstep, and the search may draw one of 2 x 2,048 steps.
    output = train(tmp_path, f"--algo a2c --env CartPole-v1 -n 4200 {search} -params n_envs:2")
    (report,) = tmp_path.glob("logs/a2c/*.csv")
    assert pandas.read_csv(report)["state"].tolist() == ["COMPLETE"] * 2 and "rollout of" in output
