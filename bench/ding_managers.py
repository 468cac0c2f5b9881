"""The manager type "shmvec" beside DI-engine's "subprocess". Run it in DI-engine's venv."""

import time
from contextlib import ExitStack, closing
from typing import Any

import gym
import numpy as np
from ding.envs import DingEnvWrapper, SyncSubprocessEnvManager

from shmvec.diagnostics.timing import Subject, compare
from shmvec.integrations.ding import ShmvecEnvManager

MANAGERS = {
    "shmvec": (ShmvecEnvManager, {}),
    "shmvec, auto": (ShmvecEnvManager, {"num_workers": "auto"}),
    "subprocess": (SyncSubprocessEnvManager, {}),
}


def managing(manager: Any) -> Subject:
    manager.seed(0)
    manager.launch()
    random = np.random.default_rng(0)

    def run(seconds: float) -> float:
        start, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            actions = random.integers(2, size=(16, 1))
            steps += len(manager.step({env: actions[env] for env in manager.ready_obs}))
        return steps / elapsed

    return run


if __name__ == "__main__":
    with ExitStack() as stack:
        subjects = {}
        for name, (cls, options) in MANAGERS.items():
            config = cls.default_config()
            config.update(options)
            manager = cls([lambda: DingEnvWrapper(gym.make("CartPole-v1"))] * 16, config)
            subjects[name] = managing(stack.enter_context(closing(manager)))
        for name, rate in compare(subjects, 6).items():
            print(f"{name}: {rate:,.0f} env steps per second")
