"""shmvec's PPO for Stable-Baselines3, beside the original. torch has one thread throughout."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium
from rollouts import Crafter, Sleeping
from suites import Options, Results

from shmvec.diagnostics.timing import repeating

STEPS = 128  # of each env, in a rollout
BREAKOUT = "ale_py:BreakoutNoFrameskip-v4"
# Each subject's PPO, its vector env, and that env's options.
SUBJECTS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "DummyVecEnv": ("theirs", "DummyVecEnv", {}),
    "SubprocVecEnv": ("theirs", "SubprocVecEnv", {"start_method": "fork"}),
    "ShmVecEnv": ("theirs", "ShmVecEnv", {}),
    "our PPO": ("ours", "ShmVecEnv", {}),
    'our PPO, "auto"': ("ours", "ShmVecEnv", {"num_workers": "auto"}),
}


@dataclass
class Job:
    make: Any
    envs: int = 16
    turns: int = 1
    subjects: tuple[str, ...] = tuple(SUBJECTS)
    policy: str = "MlpPolicy"
    settings: dict[str, Any] = field(default_factory=dict)


def model_for(job: Job, subject: str, seed: int = 0) -> Any:
    import stable_baselines3
    import torch
    from stable_baselines3.common import atari_wrappers, env_util, vec_env

    from shmvec.integrations import sb3

    torch.set_num_threads(1)
    whose, name, options = SUBJECTS[subject]
    is_ours, is_atari = whose == "ours", job.make == BREAKOUT
    envs = env_util.make_vec_env(
        job.make,
        job.envs,
        seed,
        wrapper_class=(sb3 if is_ours else atari_wrappers).AtariWrapper if is_atari else None,
        vec_env_cls=getattr(sb3 if name == "ShmVecEnv" else vec_env, name),
        vec_env_kwargs=options,
    )
    if is_atari:
        envs = vec_env.VecFrameStack(envs, 4)
    elif job.policy == "MlpPolicy":
        envs = vec_env.VecNormalize(envs)
    algorithm = (sb3 if is_ours else stable_baselines3).PPO
    return algorithm(job.policy, envs, seed=seed, **{"n_steps": STEPS} | job.settings)


def collecting(model: Any) -> Callable[[], Any]:
    callback = model._setup_learn(10**9)[1]
    return partial(model.collect_rollouts, model.env, callback, model.rollout_buffer, STEPS)


def _collection(job: Job) -> dict[str, float]:
    seconds: dict[str, list[float]] = {subject: [] for subject in job.subjects}
    with contextlib.ExitStack() as stack:
        models = {subject: model_for(job, subject) for subject in job.subjects}
        for model in models.values():
            stack.callback(model.env.close)
        runs = {subject: collecting(model) for subject, model in models.items()}
        for turn in range(job.turns + 1):
            for subject in job.subjects[:: 1 if turn % 2 else -1]:
                start = time.perf_counter()
                runs[subject]()
                seconds[subject].append(time.perf_counter() - start)
    return {
        subject: statistics.median(each[1:]) * 1e6 / (STEPS * job.envs)
        for subject, each in seconds.items()
    }


def sb3_collection(options: Options) -> Results:
    """Microseconds for each env step while PPO collects, after a first rollout."""
    sleeping = partial(Sleeping, 0.04, (50, 150))
    jobs = {
        "cartpole": Job("CartPole-v1", turns=21),
        "cheetah": Job("HalfCheetah-v5", turns=15),
        "sleeping": Job(sleeping, turns=7, subjects=("ShmVecEnv", "our PPO")),
    }
    return {key: _collection(jobs[key]) for key in options.workloads(jobs)}


def sb3_atari(options: Options) -> Results:
    """Steps per second of one env of Breakout under `AtariWrapper`, with random actions."""
    from stable_baselines3.common import atari_wrappers, monitor

    from shmvec.integrations import sb3

    def playing(wrapper: Any) -> Any:
        env = wrapper(monitor.Monitor(gymnasium.make(BREAKOUT)))
        env.reset(seed=0)
        env.action_space.seed(0)
        actions = itertools.cycle([env.action_space.sample() for _ in range(10_000)])

        def step() -> None:
            if any(env.step(next(actions))[2:4]):
                env.reset()

        return repeating(step, 1)

    wrappers = {"original": atari_wrappers.AtariWrapper, "shmvec": sb3.AtariWrapper}
    return {"breakout": options.measure({name: playing(each) for name, each in wrappers.items()})}


def small_network() -> dict[str, Any]:
    """Two convolutions, of 16 and 32 channels, and a layer of 128."""
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import nn

    class Small(BaseFeaturesExtractor):
        def __init__(self, space: gymnasium.Space) -> None:
            super().__init__(space, 128)
            convolutions = nn.Conv2d(3, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()
            self.layers = nn.Sequential(
                *convolutions, nn.Flatten(), nn.Linear(1152, 128), nn.ReLU()
            )

        def forward(self, observations: Any) -> Any:
            return self.layers(observations)

    return {"features_extractor_class": Small, "net_arch": []}


def sb3_learning(options: Options) -> Results:
    """Seconds for all of `learn`, as the median of the turns. Each turn has a seed of its own."""
    pair, images = ("SubprocVecEnv", "our PPO"), {"batch_size": 256, "n_epochs": 4}
    small = images | {"policy_kwargs": small_network()}
    jobs = {
        "cheetah": (Job("HalfCheetah-v5", turns=3), 16_384),
        "breakout": (Job(BREAKOUT, 8, 1, pair, "CnnPolicy", images), 6_144),
        "crafter": (Job(Crafter, 8, 1, pair, "CnnPolicy", small), 12_288),
    }
    results = {}
    for key in options.workloads(jobs):
        job, steps = jobs[key]
        seconds: dict[str, list[float]] = {subject: [] for subject in job.subjects}
        for turn, subject in itertools.product(range(job.turns), job.subjects):
            model = model_for(job, subject, turn)
            with contextlib.closing(model.env):
                start = time.perf_counter()
                model.learn(steps)
                seconds[subject].append(time.perf_counter() - start)
        results[key] = {subject: statistics.median(each) for subject, each in seconds.items()}
    return results
