"""Steps verifiable envs while their workers are killed and stopped at random moments.

Fails on a torn or stale row, a hang, a leak or growing memory.
"""

import argparse
import contextlib
import faulthandler
import logging
import random
import signal
import threading
import time
from collections import Counter, deque
from typing import Any

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces

import shmvec
from shmvec.native.syscalls import adopt_orphans

ENVS = 16
WORDS = 4096  # 32 KiB a row, so that a good part of a worker's time is spent writing
TIMEOUT = 0.5
HANG = 60


class Witness(gymnasium.Env):
    """Fills its whole observation with the action, which is never the same twice."""

    observation_space = spaces.Dict(
        frame=spaces.Box(-(2**62), 2**62, (WORDS,), np.int64), stamp=spaces.Discrete(2**62)
    )
    action_space = spaces.Discrete(2**62)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._left = int(self.np_random.integers(50, 300))
        return {"frame": np.zeros(WORDS, np.int64), "stamp": 0}, {"stamp": 0}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._left -= 1
        observation = {"frame": np.full(WORDS, action), "stamp": action}
        return observation, float(action), self._left == 0, False, {"stamp": action}


class Saboteur(threading.Thread):
    """Strikes once for each permit, after a random delay, while the caller keeps stepping."""

    def __init__(self, envs: shmvec.ShmVectorEnv, seed: int) -> None:
        super().__init__(daemon=True)
        self.permits = threading.Semaphore(0)
        self.faults: Counter[str] = Counter()
        self._envs = envs
        self._random = random.Random(seed)

    def run(self) -> None:
        while self.permits.acquire():
            while not self._strike():
                pass

    def _strike(self) -> bool:
        time.sleep(self._random.uniform(0, 0.005))
        kind = self._random.choices(["kill", "pause", "freeze"], [14, 5, 1])[0]
        if not (pid := self._random.choice(self._envs.worker_pids)):
            return False
        try:
            worker = psutil.Process(pid)
            worker.send_signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
            if kind == "pause":
                time.sleep(self._random.uniform(0, 0.02))
                worker.resume()
        except psutil.NoSuchProcess:
            return False
        self.faults[kind] += 1
        return True


def check(observations: dict[str, np.ndarray], stamps: np.ndarray) -> None:
    assert (observations["stamp"] == stamps).all(), "a stale row"
    assert (observations["frame"] == stamps[:, None]).all(), "a torn row"


def footprint() -> int:
    """The memory of all processes, in MiB."""
    pss = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            pss += process.memory_full_info().pss
    return pss >> 20


def soak(steps: int, faults: int, seed: int, workers: int) -> dict[str, Any]:
    descriptors, children = psutil.Process().num_fds(), psutil.Process().children(recursive=True)
    envs = shmvec.ShmVectorEnv(
        [Witness] * ENVS, num_workers=workers, max_restarts=10**9, step_timeout=TIMEOUT
    )
    saboteur = Saboteur(envs, seed)
    saboteur.start()
    held: deque[tuple[Any, np.ndarray]] = deque(maxlen=3)
    batches = steps // ENVS
    stamps, ended = np.zeros(ENVS, np.int64), np.zeros(ENVS, bool)
    restarts, memory = 0, []
    envs.reset(seed=seed)
    batch = 0
    while batch < batches or saboteur.faults.total() < faults:
        if batch % 1000 == 0:
            faulthandler.dump_traceback_later(HANG, exit=True, file=2)
        if batch < batches and (batch + 1) * faults // batches > batch * faults // batches:
            saboteur.permits.release()
        batch += 1
        actions = np.arange(ENVS) + batch * ENVS
        observations, rewards, terminated, truncated, infos = envs.step(actions)
        # An env that fails keeps its last stamp. One that resets has 0, and the rest the action.
        stamps = np.where(truncated, stamps, np.where(ended, 0, actions))
        assert (rewards == np.where(truncated, 0, stamps)).all(), "a wrong reward"
        assert (infos.get("stamp", 0) == np.where(truncated, 0, stamps)).all(), "a wrong info"
        assert (infos.get("restarted", False) >= truncated).all(), "an unexplained truncation"
        check(observations, stamps)
        held.append((observations, stamps))
        if batch % 16 == 0:
            check(*held[0])
        ended = terminated | truncated
        restarts += int(truncated.sum())
        if batch % (batches // 10) == 0:
            memory.append(footprint())
    envs.close()
    faulthandler.cancel_dump_traceback_later()
    assert psutil.Process().children(recursive=True) == children, "a leaked process"
    assert psutil.Process().num_fds() <= descriptors, "a leaked descriptor"
    assert min(memory[-3:]) <= 1.1 * max(memory[:3]), f"memory grew: {memory}"
    return {
        "env steps": batch * ENVS,
        "faults": dict(saboteur.faults),
        "env restarts": restarts,
        "MiB at each tenth": memory,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=4)
    options = parser.parse_args()
    logging.getLogger("shmvec").setLevel(logging.ERROR)
    adopt_orphans()  # so that a leaked process stays in sight
    start = time.monotonic()
    print(soak(options.steps, options.faults, options.seed, options.workers))
    print(f"passed in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
