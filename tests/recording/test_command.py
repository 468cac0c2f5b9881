"""What `shmvec record` says when the user's code or setup is at fault."""

import numpy as np
import pytest

from shmvec.cli import main
from shmvec.recording import Dataset


def buggy_policy(observations):
    return int("left")


@pytest.mark.parametrize(
    ("arguments", "place"),
    [
        (["CartPole-v1", "--policy", "recording.test_command:buggy_policy"], "in buggy_policy"),
        (["envs:raising"], "in reset"),
    ],
)
def test_a_bug_in_the_users_code_gets_its_traceback(arguments, place, tmp_path, capsys):
    assert main(["record", *arguments, str(tmp_path), "--steps", "9", "--num-envs", "2"]) == 2
    assert place in (printed := capsys.readouterr().err) and "record.py" not in printed


def test_a_missing_package_gets_one_line(tmp_path, capsys):
    assert main(["record", "worlds:Uninstalled-v0", str(tmp_path), "--steps", "1"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "Box2D is not installed" in line


def marking_policy(observations, rows):
    assert (rows.starts == (rows.steps == 0)).all() and (rows.trials % 2 == rows.env_ids).all()
    return rows.starts.astype(int)


def test_the_policy_is_told_where_episodes_start(tmp_path):
    arguments = ["--policy", "recording.test_command:marking_policy", "--num-envs", "2"]
    assert main(["record", "CartPole-v1", str(tmp_path), "--episodes", "6", *arguments]) == 0
    assert [np.flatnonzero(each.actions).tolist() for each in Dataset(tmp_path)] == [[0]] * 6
