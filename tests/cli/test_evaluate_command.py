"""shmvec evaluate."""

import subprocess
import sys

import pandas
import pytest

from shmvec import cli

MODULE = """
import gymnasium
def lean(observations, gain=1):
    return (gain * observations[:, 2] > 0).astype(int)
def by_trial(observations, rows):
    return [[trial % 2] * 2 for trial in rows.trials]
def by_keyword(observations, *, rows):
    return rows.trials % 2
def wrong(observations):
    return observations.speed
def tilted(env):
    return env.unwrapped.state[2] > 0.1
def fragile():
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: r / 0)
"""


@pytest.fixture
def evaluate(tmp_path, monkeypatch, capsys):
    (tmp_path / "pilots.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda line: (cli.main(["evaluate", *line.split()]), *capsys.readouterr())


def test_it_prints_a_table_keeps_videos_and_resumes(evaluate, tmp_path):
    line = "CartPole-v1 CartPole-v0 --policy pilots:by_trial --episodes 2 --chunk 2 --seed 5"
    line += " --success pilots:tilted --out out --videos failures"
    command = [sys.executable, "-m", "shmvec", "evaluate", *line.split()]
    first = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert [row.split("|")[2].strip() for row in first.splitlines()[2:4]] == ["50.0%"] * 2
    frame = pandas.read_json(tmp_path / "out/trials.jsonl", lines=True).sort_values("trial")
    assert frame.seed.tolist() == [5, 6, 5, 6] and frame.success.tolist() == [True, False] * 2
    assert [(tmp_path / "out" / video).exists() for video in frame.video.dropna()] == [True] * 2
    assert evaluate(line)[:2] == (0, first)
    code, _, error = evaluate(line.replace("by_trial", "lean"))
    assert code == 2 and "holds another evaluation" in error and error.count("\n") == 1


def test_rows_may_be_a_keyword(evaluate):
    code, out, _ = evaluate("CartPole-v1 --policy pilots:by_keyword --episodes 2")
    assert code == 0 and "CartPole-v1" in out


def test_recorded_errors_are_listed(evaluate):
    line = "CartPole-v1 pilots:fragile --policy pilots:lean --episodes 1 --on-error record"
    code, out, _ = evaluate(line)
    assert code == 1 and "pilots:fragile, seed 0: ZeroDivisionError" in out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("pilots:fragile --policy pilots:lean", ["'pilots:fragile', seed 0", "r / 0"]),
        ("CartPole-v1 --policy pilots:wrong", ["policy raised", "observations.speed"]),
        ("CartPole-v1 CartPole-v1 --policy pilots:lean", ["named twice"]),
        ("CartPole-v1 Acrobot-v1 --policy pilots:lean", ["unlike", "Acrobot-v1"]),
        ("CartPole-v1 --policy pilots:lean --videos all", ["needs --out"]),
        ("CartPole-v1 --policy pilots:none", ["not a module:callable"]),
    ],
)
def test_mistakes(line, words, evaluate):
    code, _, error = evaluate(f"{line} --episodes 1")
    assert code == 2 and all(word in error for word in words) and "run.py" not in error, error
