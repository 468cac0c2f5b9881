"""What `shmvec record` says when the user's code or setup is at fault."""

import pytest

from shmvec.cli import main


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
