"""A seeded random walk over an evaluation: faults, Ctrl-C and resuming, beside a plain loop."""

import contextlib
import gc
import random
from functools import partial

import numpy as np
from envs import FAULTS
from model import ctrl_c_after
from model_fronts import EPISODE, GAIN, LIFETIME, SEED, STEPS, Ledger

import shmvec

GAINS = {"one": 1, "two": 2, "three": 3}


class Trialled(Ledger):
    """Depends on its seed alone. A file "SEED-STEP-FAULT" in `faults` makes it fail there once."""

    def __init__(self, gain, faults=None):
        super().__init__()
        self.gain, self.faults = gain, faults

    def observe(self):
        observation = super().observe().reshape(32, -1)
        observation[:, [EPISODE, LIFETIME]] = 0
        return observation.ravel()

    def reset(self, *, seed=None, options=None):
        self.fail_at(seed, "reset")
        return super().reset(seed=seed)

    def step(self, action):
        self.fail_at(self.seed, self.steps)
        *result, _ = super().step(action)
        return *result, {"success": self.total == 20}

    def fail_at(self, seed, step):
        for file in self.faults.glob(f"{seed}-{step}-*") if self.faults else ():
            with contextlib.suppress(FileNotFoundError):
                file.unlink()
                FAULTS[file.name.split("-")[2]]()


def policy(observations, rows=None):
    assert rows is None or rows.steps.tolist() == observations[:, STEPS].tolist()
    return (observations[:, SEED] * 7 + observations[:, STEPS] * observations[:, GAIN]) % 10


def plain_loop(trial):
    env, total = Trialled(GAINS[trial.task]), 0.0
    observation = env.reset(seed=trial.seed)[0]
    while True:
        observation, reward, terminated, truncated, info = env.step(policy(observation[None])[0])
        total += reward
        if terminated or truncated or info["success"]:
            return total, env.steps, info["success"]


def walk_evaluation(folder, seed, rounds, **options):
    chance, interrupts = random.Random(seed), 0
    (faults := folder / "faults").mkdir()
    tasks = {name: partial(Trialled, gain, faults) for name, gain in GAINS.items()}
    kinds = ["raise"] if options.get("num_workers") == 0 else ["raise", "exit"]
    for number in range(rounds):
        trials = [shmvec.Trial(chance.choice([*GAINS]), chance.randrange(50)) for _ in range(20)]
        result = None
        while result is None:
            for trial in chance.sample(trials, 3):
                step = chance.choice(["reset", 0, 1, 2])
                (faults / f"{trial.seed}-{step}-{chance.choice(kinds)}").touch()
            num_envs = chance.randint(1, 4)
            try:
                with ctrl_c_after(int(300_000 ** chance.uniform(0.55, 1))):
                    result = shmvec.evaluate_suite(
                        tasks,
                        policy,
                        trials,
                        success="success",
                        out=folder / str(number),
                        num_envs=num_envs,
                        batch_size=chance.choice([None, 1, num_envs]),
                        max_restarts=1000,
                        **options,
                    )
            except KeyboardInterrupt:
                interrupts += 1
            gc.collect()  # the folder is free once nothing holds the interrupted call
        got = np.column_stack([result.returns, result.lengths, result.successes])
        assert got.tolist() == [[*map(float, plain_loop(trial))] for trial in trials]
    assert interrupts
