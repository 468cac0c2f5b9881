import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from training import train_on

EXAMPLES = Path(__file__).parents[2] / "examples"
ELSEWHERE = {"metaworld_suite.py", "planning.py"}  # in tests/with_robots and tests/fronts
RUNS = {
    "checkpoint.py": (["run.pickle", "--steps", "20"], "step 20"),
    "clone_cartpole.py": (["data"], "clone: mean return 500"),
    "custom_manager.py": ([], "episodes in 16000 steps"),
    "dqn_cartpole.py": ([], "reached a return of 200"),
    "nested_robot.py": ([], "camera (4, 120, 160, 3) is a view: True"),
    "ppo_cartpole.py": ([], "solved in"),
    "ppo_continuous.py": (["--updates", "1"], "s in rollouts"),
    "sb3_agents.py": (["2400"], "mean return"),
    "sb3_atari.py": (["300"], "policy_gradient_loss"),
}


@pytest.mark.timeout(240)
@pytest.mark.parametrize("name", sorted({path.name for path in EXAMPLES.glob("*.py")} - ELSEWHERE))
def test_example(name, tmp_path):
    arguments, expected = RUNS[name]
    assert expected in subprocess.check_output(
        [sys.executable, EXAMPLES / name, *arguments], text=True, cwd=tmp_path
    )


@pytest.mark.timeout(240)
def test_ppo_ends_with_the_same_weights_on_either_stack():
    ours, theirs = (train_on(stack, "Hopper-v5", 2) for stack in ("whole", "sync"))
    assert ours["weights"] == theirs["weights"] and ours["return"] == theirs["return"]


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_the_return_rises_on_simple_spread():
    before, after = runpy.run_path(str(EXAMPLES / "sb3_agents.py"))["train"](100_000)
    assert after > before + 2
