"""What the CPUs do during a loop of `step()`: how much they work, and what they wait for."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmvec.system.resources import usable_cpus

_NOTABLE = 0.1  # a wait that takes this share of the CPUs' time is worth advice


@dataclass
class Waiting:
    """How the CPUs that the workers can use spend their time. The four shares add up to 1."""

    cpus: int
    busy: float  # inside an env's step or reset
    resets: float  # waiting for another env's reset
    slow_steps: float  # waiting for another env's step
    caller: float  # waiting for the next actions, and for being woken
    episodes: int  # how many episodes ended during the measurement

    @property
    def summary(self) -> str:
        unseen = "" if self.episodes else ". No episode ended, so resets are left out"
        return (
            f"a loop of step() keeps {self.cpus} of the CPUs busy with the envs {self.busy:.0%} of "
            f"the time. They are idle {self.resets:.0%} while another env resets, "
            f"{self.slow_steps:.0%} while another steps, and {self.caller:.0%} while results and "
            f"actions are handed over. Your policy's time comes on top{unseen}"
        )

    @property
    def advice(self) -> str:
        if self.resets >= _NOTABLE:
            return "Use envs.rollout(), or reset_ahead=True if your trainer must call step()"
        if self.slow_steps >= _NOTABLE:
            return "Use envs.rollout(); reset_ahead would not help"
        return "So envs.rollout() only gains if the policy is slow; reset_ahead would not help"


def measure(envs: Any, steps: int, seconds: float) -> Waiting:
    """Steps with random actions, for at least `steps` steps and at least `seconds`.

    A batch takes as long as its busiest worker, or as long as the work takes when spread evenly
    over the CPUs, if that is longer. The time beyond the even spread is spent waiting. The part
    that the steps alone would cause counts as `slow_steps`, and the rest as `resets`.
    """
    _, workers = np.unique(envs.worker_pids, return_inverse=True)
    cpus = min(usable_cpus(), int(workers.max()) + 1)
    totals, wall, taken = np.zeros(3), 0.0, 0
    first = before = envs.stats()
    end = time.perf_counter() + seconds
    while taken < steps or time.perf_counter() < end:
        actions, start = envs.action_space.sample(), time.perf_counter()
        envs.step(actions)
        took, after = time.perf_counter() - start, envs.stats()
        stepping, resetting = (after[k] - before[k] for k in ("step_seconds", "reset_seconds"))
        loads = np.bincount(workers, stepping + resetting)
        # An env's time includes any time in which another worker had its CPU. So the figures are
        # capped at the time that the batch took.
        busy = min(took, loads.sum() / cpus)
        waited = max(0.0, min(took, loads.max()) - busy)
        uneven = np.bincount(workers, stepping).max() - stepping.sum() / cpus
        for_steps = min(waited, max(0.0, uneven))
        totals += busy, waited - for_steps, for_steps
        wall, taken, before = wall + took, taken + 1, after
    busy, resets, slow_steps = (totals / wall).tolist()
    episodes = int((before["episodes"] - first["episodes"]).sum())
    return Waiting(cpus, busy, resets, slow_steps, max(0, 1 - busy - resets - slow_steps), episodes)
