import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import shmvec
from shmvec.cli import main


def shmvec_command(*arguments):
    command = [sys.executable, "-m", "shmvec", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])


def test_bench_ends_with_a_call_that_works():
    out = shmvec_command("bench", "CartPole-v1", "--seconds", 1, "--num-envs", 3).stdout
    assert "AsyncVectorEnv" in out and "caller_steps" in out
    with closing(eval(out.splitlines()[-1], {"shmvec": shmvec})) as envs:
        assert envs.reset()[0].shape == (3, 4)


def test_bench_of_a_factory_as_json():
    result = shmvec_command("bench", "envs:noisy", "--seconds", 1, "--num-envs", 2, "--json")
    report = json.loads(result.stdout)
    assert [row["steps_per_second"] > 0 for row in report["results"]] == [True] * 6
    assert report["fastest"].startswith("shmvec.ShmVectorEnv([envs.noisy] * 2")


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


@pytest.mark.parametrize(
    ("name", "code", "messages"),
    [
        ("CartPole-v1", 0, ["float32", "(4,)", "16", "is fit"]),
        ("envs:chatty", 0, ["info['a']['tags'] needs pickling"]),
        ("envs:out_of_bounds", 1, ["observation['[red]'] is outside its space", "Widen"]),
        ("envs:misshapen", 1, ["has shape (2,), expected (1,)"]),
        ("envs:Unseeded", 1, ["observation differs at step 0", "unseeded randomness"]),
        ("envs:Communal", 1, ["reward differs at step 1", "share a process"]),
        ("envs:raising", 1, ["KeyError", "envs.py"]),
        ("envs:hanging", 1, ["reset() took more than 1 s"]),
    ],
)
def test_check(name, code, messages, capsys):
    assert main(["check", name, "--timeout", "1"]) == code
    out = capsys.readouterr().out
    assert all(message in out for message in messages), out
