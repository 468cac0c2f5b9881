"""Everything that is compared, each as a context manager that gives a timing subject."""

import itertools
import multiprocessing
import os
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
from shmvec.diagnostics.timing import Subject, repeating, stepping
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
def ale_vector_env(n: int) -> Iterator[Subject]:
    """ALE's own vectoriser, set to do what AtariPreprocessing and a stack of 4 do."""
    from ale_py.vector_env import AtariVectorEnv

    options = {"reward_clipping": False, "use_fire_reset": False, "num_threads": usable_cpus()}
    yield stepping(AtariVectorEnv("pong", n, repeat_action_probability=0.25, **options))


def ceiling(workload: Workload, n: int, barrier: bool = False) -> AbstractContextManager[Subject]:
    """The same envs in plain loops, one process per CPU, with no transport at all."""
    processes = min(n, usable_cpus())
    env_fns = [workload.make] * n
    return plain_loops([env_fns[first::processes] for first in range(processes)], barrier)


@contextmanager
def plain_loops(shares: list[list[Callable[[], Any]]], barrier: bool) -> Iterator[Subject]:
    """With `barrier`, the loops wait for each other after each batch, as lockstep requires."""
    pipes, processes = [], []
    meeting = multiprocessing.RawArray("q", len(shares) + 1) if barrier else None
    for index, share in enumerate(shares):
        ours, theirs = multiprocessing.Pipe()
        processes.append(
            multiprocessing.Process(target=_loop, args=(share, theirs, meeting, index))
        )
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


def _loop(env_fns: list[Callable[[], Any]], pipe: Connection, meeting: Any, index: int) -> None:
    envs = [make() for make in env_fns]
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

    run = repeating(step, len(envs))
    if meeting is not None:
        run = partial(_in_lockstep, step, len(envs), memoryview(meeting).cast("B").cast("q"), index)
    while True:
        pipe.send(run(pipe.recv()))


def _in_lockstep(step: Any, envs: int, meeting: memoryview, index: int, seconds: float) -> float:
    """`meeting` has each loop's count of batches, and then the count at which they all stop."""
    counts, clock = meeting[:-1], time.perf_counter
    start, first = clock(), counts[index]
    for batch in itertools.count(first + 1):
        step()
        if index == 0 and clock() - start > seconds:
            meeting[-1] = batch
        counts[index] = batch
        while min(counts) < batch:
            os.sched_yield()
        if meeting[-1] == batch:
            break
    return (batch - first) * envs / (clock() - start)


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
    "barrier": partial(ceiling, barrier=True),
    "subproc": subproc,
    "envpool": envpool,
}
