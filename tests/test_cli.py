import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import shmvec


def shmvec_command(*arguments):
    command = [sys.executable, "-m", "shmvec", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)


def test_bench_ends_with_a_call_that_works():
    out = shmvec_command("bench", "CartPole-v1", "--seconds", 1, "--num-envs", 3).stdout
    assert "AsyncVectorEnv" in out and "caller_steps" in out
    with closing(eval(out.splitlines()[-1], {"shmvec": shmvec})) as envs:
        assert envs.reset()[0].shape == (3, 4)


def test_bench_of_a_factory_as_json():
    result = shmvec_command("bench", "envs:Scripted", "--seconds", 1, "--num-envs", 2, "--json")
    report = json.loads(result.stdout)
    assert [row["steps_per_second"] > 0 for row in report["results"]] == [True] * 6
    assert report["fastest"].startswith("shmvec.ShmVectorEnv([envs.Scripted] * 2")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CartPol-v1", "Did you mean: `CartPole`"),
        ("no_such_module:make", "cannot import no_such_module"),
        ("envs:Typo", "Nor has envs a function Typo"),
        ("envs:Sampler", "missing 1 required positional argument"),
    ],
)
def test_mistakes_get_one_line(name, message):
    result = shmvec_command("bench", name)
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr
