"""What `shmvec bench` says that the CPUs wait for. The envs sleep, so load changes little."""

import json
import time
from functools import partial

import pytest
from envs import Counter
from gymnasium import spaces
from support import vector

from shmvec.cli import main
from shmvec.diagnostics import waiting


class Paced(Counter):
    action_space = spaces.Discrete(1)

    def __init__(self, step=0.05, reset=0.0, length=1000):
        super().__init__(length=length)
        self.seconds = {"step": step, "reset": reset}

    def enter(self, method):
        time.sleep(getattr(self, "seconds", {}).get(method, 0))


@pytest.mark.parametrize(
    ("second", "largest", "advice"),
    [
        (partial(Paced, reset=0.6, length=2), "resets", "or reset_ahead=True"),
        (partial(Paced, step=0.15), "slow_steps", "Use envs.rollout(); reset_ahead would not"),
        (partial(Paced), None, "only gains if the policy is slow"),
    ],
)
@pytest.mark.slow
def test_the_cause_of_the_waiting_is_found(second, largest, advice, monkeypatch):
    monkeypatch.setattr(waiting, "usable_cpus", lambda: 2)
    with vector([Paced, second]) as envs:
        envs.reset()
        found = waiting.measure(envs, 6, 0)
    assert advice in found.advice and f"{found.busy:.0%} of the time" in found.summary
    assert largest is None or getattr(found, largest) > found.caller
    assert largest is None or getattr(found, largest) == max(found.resets, found.slow_steps)


def test_bench_reports_it(capsys):
    assert main(["bench", "CartPole-v1", "--seconds", "1", "--num-envs", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert 0 < report["waiting"]["busy"] <= 1 and "rollout" in report["advice"]
