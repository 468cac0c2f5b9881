"""The example on Meta-World's ten tasks, with cameras."""

import os
import subprocess
import sys

import av
import pandas
import pytest
from support import ROOT

PLAIN_LOOP = """
import metaworld_suite as example
for task in example.MT10_V3:
    env, total, plan = example.make_env(task), 0.0, []
    state, _ = env.reset(seed=0)
    for length in range(1, example.MAX_STEPS + 1):
        plan = plan or list(example.plan(task, state))
        state, reward, _, _, info = env.step(plan.pop(0))
        total += float(reward)  # some are float32, and NumPy would round the sum to that
        if info["success"]:
            break
    print(task, float(total), length, bool(info["success"]))
"""
VIDEO = """
import metaworld_suite as example
example.evaluate(1, {"reach-v3": lambda: example.make_env("reach-v3")}, max_steps=12, out=OUT,
                 videos="failures")
"""


def python(*arguments):
    environment = os.environ | {"MUJOCO_GL": "osmesa"}
    options = {"cwd": ROOT / "examples", "env": environment, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, *map(str, arguments)], **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.timeout(600)
def test_the_example_equals_a_plain_loop(tmp_path):
    table = python("metaworld_suite.py", "--episodes", 1, "--num-envs", 3, "--out", tmp_path)
    frame = pandas.read_json(tmp_path / "trials.jsonl", lines=True, precise_float=True)
    rows = frame.sort_values("trial")[["task", "return", "length", "success"]].values
    assert [" ".join(map(str, row)) for row in rows] == python("-c", PLAIN_LOOP).splitlines()
    assert frame.success.sum() >= 6 and all(task in table for task in frame.task)


@pytest.mark.timeout(200)
def test_a_video_of_a_failure(tmp_path):
    python("-c", VIDEO.replace("OUT", repr(str(tmp_path))))
    with av.open(str(tmp_path / "videos/0-reach-v3-seed0.mp4")) as file:
        frames = [frame.to_ndarray(format="gray") for frame in file.decode(video=0)]
    assert len(frames) == 13 and frames[0].std() > 10 and (frames[0] != frames[-1]).any()
