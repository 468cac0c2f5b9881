"""Everything that is compared, each as a context manager that gives a timing subject."""

import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from workloads import Workload

from shmvec import ShmVectorEnv
from shmvec.cli.timing import Subject, repeating, stepping
from shmvec.system.resources import usable_cpus

Maker = Callable[[Workload, int], AbstractContextManager[Subject]]

VECTOR_ENVS: dict[str, Callable[..., Any]] = {
    "auto": partial(ShmVectorEnv, num_workers="auto"),
    "caller_steps": partial(ShmVectorEnv, num_workers="auto", caller_steps=True),
    "per_env": ShmVectorEnv,
    "in_process": partial(ShmVectorEnv, num_workers=0),
    "async": AsyncVectorEnv,
    "sync": SyncVectorEnv,
}


@contextmanager
def vector_env(name: str, workload: Workload, n: int) -> Iterator[Subject]:
    with closing(VECTOR_ENVS[name]([workload.make] * n)) as envs:
        yield stepping(envs)


def batches(space: Any, n: int) -> Callable[[], np.ndarray]:
    space.seed(0)
    return itertools.cycle(
        [np.array([space.sample() for _ in range(n)]) for _ in range(61)]
    ).__next__


def sb3_stepping(envs: Any) -> Subject:
    envs.reset()
    draw = batches(envs.action_space, envs.num_envs)
    return repeating(lambda: envs.step(draw()), envs.num_envs)


@contextmanager
def subproc(workload: Workload, n: int) -> Iterator[Subject]:
    from stable_baselines3.common.vec_env import SubprocVecEnv

    with closing(SubprocVecEnv([workload.make] * n, start_method="fork")) as envs:
        yield sb3_stepping(envs)


@contextmanager
def envpool(workload: Workload, n: int) -> Iterator[Subject]:
    import envpool

    envs = envpool.make_gymnasium(**workload.envpool, num_envs=n, num_threads=usable_cpus())
    envs.reset()
    draw = batches(envs.action_space, n)
    yield repeating(lambda: envs.step(draw()), n)


@contextmanager
def ceiling(workload: Workload, n: int) -> Iterator[Subject]:
    """The same envs in plain loops, one process per CPU, with no transport at all."""
    pipes, processes = [], []
    for share in np.array_split(range(n), min(n, usable_cpus())):
        ours, theirs = multiprocessing.Pipe()
        processes.append(multiprocessing.Process(target=_loop, args=(workload, len(share), theirs)))
        processes[-1].start()
        pipes.append(ours)

    def run(seconds: float) -> float:
        for pipe in pipes:
            pipe.send(seconds)
        return sum(pipe.recv() for pipe in pipes)

    try:
        run(0.001)
        yield run
    finally:
        for process in processes:
            process.kill()
            process.join()


def _loop(workload: Workload, count: int, pipe: Connection) -> None:
    envs = [workload.make() for _ in range(count)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    draw = itertools.cycle(
        [[env.action_space.sample() for env in envs] for _ in range(61)]
    ).__next__

    def step() -> None:
        for env, action in zip(envs, draw(), strict=True):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    while True:
        pipe.send(repeating(step, count)(pipe.recv()))


@contextmanager
def busy_process() -> Iterator[None]:
    process = multiprocessing.Process(target=_spin)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def _spin() -> None:
    while True:
        time.monotonic()


SUBJECTS: dict[str, Maker] = {name: partial(vector_env, name) for name in VECTOR_ENVS} | {
    "ceiling": ceiling,
    "subproc": subproc,
    "envpool": envpool,
}
