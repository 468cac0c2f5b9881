"""Small robot tasks, a policy for them, and the plain loop that a suite must equal."""

import itertools
import os
import time
from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces
from support import assert_same

import shmvec


class Reach(gymnasium.Env):
    """A point moves toward a goal. `on(event, env)` is called at each thing that it does."""

    action_space = spaces.Box(-1, 1, (2,), np.float32)
    metadata = {"render_fps": 10}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, gain=0.1, on=lambda event, env: None, size=(16, 24)):
        self.gain, self.on, self.size = gain, on, size
        self.observation_space = spaces.Box(-10 / gain, 10 / gain, (2,), np.float64)
        self.seed = self.steps = None
        on("build", self)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.steps = seed, 0
        self.on("reset", self)
        self.gap = np.array((options or {}).get("gap", self.np_random.uniform(-2, 2, 2)), float)
        return self.gap.copy(), {}

    def step(self, action):
        self.steps += 1
        self.on("step", self)
        self.gap -= self.gain * np.asarray(action)
        info = {"success": np.float32(self.is_near()), "gap": self.gap.astype(np.float32)}
        return self.gap.copy(), -np.float32(abs(self.gap).sum()), self.steps == 45, False, info

    def is_near(self):
        return abs(self.gap).max() < 0.2

    def render(self):
        self.on("render", self)
        return np.full((*self.size, 3), 5 * self.steps, np.uint8)

    def close(self):
        self.on("close", self)


GAINS = {"door": 0.1, "push": 0.04, "stuck": 0.001}
TRIALS = [shmvec.Trial(task, seed) for seed in range(4) for task in GAINS]
TRIALS += [shmvec.Trial("stuck", 7, {"gap": np.array([0.1, 0.0])}), TRIALS[0]]


def tasks(on=lambda event, env: None):
    return {name: partial(Reach, gain, on) for name, gain in GAINS.items()}


def toward(observations, rows=None):
    return np.clip(3 * observations, -1, 1)


def in_chunks(k):
    def policy(observations, rows=None):
        gaps = observations["gap"] if isinstance(observations, dict) else observations
        return toward(gaps)[:, None] * np.linspace(1, 0.5, k)[:, None]

    return policy


def camera(env, observation):
    return {"image": env.render(), "gap": observation, "task": f"gain {env.gain}"}


def plain_loop(trials=TRIALS, max_steps=None, chunk=None, success=True):
    rows = []
    for task, seed, options in trials:
        env, total, plan = Reach(GAINS[task]), 0.0, []
        observation, _ = env.reset(seed=seed, options=options)
        for length in itertools.count(1):
            batch = observation[None]
            plan = plan or list(in_chunks(chunk)(batch)[0] if chunk else toward(batch))
            observation, reward, terminated, _, info = env.step(plan.pop(0))
            total += float(reward)
            if terminated or length == max_steps or (success and info["success"]):
                break
        rows.append((seed, total, length, terminated, bool(info["success"]), info))
    *arrays, infos = zip(*rows, strict=True)
    return *map(np.array, arrays), list(infos)


def fields(result):
    names = "seeds", "returns", "lengths", "terminated", "successes", "final_infos"
    return tuple(getattr(result, name) for name in names)


def suite(named=None, policy=toward, trials=TRIALS, **options):
    options = {"num_envs": 3, "success": "success"} | options
    return shmvec.evaluate_suite(named or tasks(), policy, trials, **options)


def check_equal(result, **rules):
    assert_same(fields(result), plain_loop(**rules))


def write_down(folder, event, env):
    """Each process has a file, since on Windows two that append at once can lose a line."""
    folder.mkdir(exist_ok=True)
    with open(folder / str(os.getpid()), "a") as file:
        print(time.perf_counter_ns(), event, os.getpid(), env.gain, env.seed, file=file)


def diary(folder, event=None):
    """Each line as (event, pid, gain, seed), in the order of time."""
    lines = [line.split() for file in folder.iterdir() for line in file.read_text().splitlines()]
    lines.sort(key=lambda line: int(line[0]))
    return [tuple(line[1:]) for line in lines if event in (None, line[1])]
