"""The comparisons of the vector env."""

import contextlib
import itertools
import statistics
import time
import timeit
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from gymnasium.vector import utils
from subjects import SUBJECTS, VECTOR_ENVS, busy_process, plain_loops
from workloads import WORKLOADS, Busy

from shmvec import AsyncPool, SharedBuffer, ShmVectorEnv
from shmvec.diagnostics.timing import WINDOW, Key, Subject, compare, repeating, stepping
from shmvec.system.resources import usable_cpus

ENVS = 16

Results = dict[str, dict[str, float]]


@dataclass
class Options:
    windows: int
    only: list[str] | None
    subjects: list[str] | None

    def workloads(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if not self.only or key in self.only]

    def measure(self, subjects: dict[Key, Subject]) -> dict[Key, float]:
        return compare(subjects, self.windows * WINDOW * len(subjects))


def side_by_side(options: Options, key: str, names: Iterable[str]) -> dict[str, float]:
    workload = WORKLOADS[key]
    with contextlib.ExitStack() as stack:
        subjects = {
            name: stack.enter_context(SUBJECTS[name](workload, ENVS))
            for name in names
            if (not options.subjects or name in options.subjects)
            and (name != "envpool" or workload.envpool)
            and (name, key) != ("subproc", "nested")  # it refuses nested spaces
        }
        return options.measure(subjects)


def throughput(options: Options) -> Results:
    """Env steps per second."""
    return {key: side_by_side(options, key, SUBJECTS) for key in options.workloads(WORKLOADS)}


def busy(options: Options) -> Results:
    """Env steps per second beside a process that never sleeps."""
    names = ["auto", "caller_steps", "per_env", "async"]
    with busy_process():
        return {key: side_by_side(options, key, names) for key in options.workloads(WORKLOADS)}


def policy(options: Options) -> Results:
    """Env steps per second with a torch policy between steps. The ceiling has none."""
    results = {}
    for key in options.workloads(["cartpole", "cheetah"]):
        with contextlib.ExitStack() as stack:
            subjects = {}
            for name, make in VECTOR_ENVS.items():
                envs = stack.enter_context(contextlib.closing(make([WORKLOADS[key].make] * ENVS)))
                subjects[name] = with_policy(envs)
            pool = AsyncPool([WORKLOADS[key].make] * ENVS, ENVS // 2, num_workers="auto")
            subjects["pool of 8"] = with_policy(stack.enter_context(pool))
            subjects["ceiling"] = stack.enter_context(SUBJECTS["ceiling"](WORKLOADS[key], ENVS))
            results[key] = options.measure(subjects)
    return results


def with_policy(envs: Any) -> Subject:
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    space, linear, tanh = envs.single_action_space, torch.nn.Linear, torch.nn.Tanh
    inputs, outputs = envs.single_observation_space.shape[0], (space.shape or [space.n])[0]
    layers = linear(inputs, 256), tanh(), linear(256, 256), tanh(), linear(256, int(outputs))
    network = torch.nn.Sequential(*layers).requires_grad_(False)

    def act(observations: np.ndarray) -> np.ndarray:
        output = network(torch.from_numpy(observations).float())
        return (output if space.shape else output.argmax(1)).numpy()

    def step() -> None:
        nonlocal observations
        observations = envs.step(act(observations))[0]

    def take_turn() -> None:
        observations, *_, infos = envs.recv()
        envs.send(act(observations), infos["env_id"])

    if isinstance(envs, AsyncPool):
        envs.async_reset(seed=0)
        return repeating(take_turn, envs.batch_size)
    observations = envs.reset(seed=0)[0]
    return repeating(step, envs.num_envs)


def unequal(options: Options) -> Results:
    """Env steps per second, where a slow env takes 400 us and a quick one 20."""
    slow, quick, cpus = partial(Busy, 400e-6), partial(Busy, 20e-6), usable_cpus()
    orders = {
        "8 slow, then 8 quick": [slow] * 8 + [quick] * 8,
        "12 quick, then 4 slow": [quick] * 12 + [slow] * 4,
        "by turns": [slow, quick] * 8,
    }
    results = {}
    for order, env_fns in orders.items():
        ranked = sorted(env_fns, key=lambda make: make is slow)
        with (
            VECTOR_ENVS["auto"](env_fns) as auto,
            ShmVectorEnv(env_fns, num_workers=cpus) as counted,
            plain_loops([ranked[first::cpus] for first in range(min(cpus, ENVS))], True) as best,
        ):
            subjects = {"auto": stepping(auto), f"{cpus} workers": stepping(counted), "best": best}
            results[order] = options.measure(subjects)
    return results


def serial(options: Options) -> Results:
    """Nanoseconds per env that the caller spends while the workers wait for it."""
    results = {}
    for key, n in itertools.product(options.workloads(["cartpole", "cheetah"]), (16, 256)):
        with VECTOR_ENVS["auto"]([WORKLOADS[key].make] * n) as envs:
            envs.reset(seed=0)
            subjects = {"send": phase_of_step(envs, 0), "collect": phase_of_step(envs, 2)}
            subjects["whole step"] = stepping(envs)
            results[f"{key} x {n}"] = {
                name: 1e9 / r for name, r in options.measure(subjects).items()
            }
    return results


def writes(options: Options) -> Results:
    """Nanoseconds to write one row. Unlike in test_buffers.py, the subjects take turns."""
    results = {}
    for key in options.workloads(["floats", "nested", "camera"]):
        space = WORKLOADS[key].make().observation_space
        names = {
            "space": space,
            "value": space.sample(),
            "buffer": SharedBuffer(space, ENVS),
            "memory": utils.create_shared_memory(space, ENVS),
            "write": utils.write_to_shared_memory,
        }
        statements = {
            "SharedBuffer": "buffer.write(3, value)",
            "Gymnasium": "write(space, 3, value, memory)",
        }
        if key == "camera":
            names |= {"row": np.ones((ENVS, *space.shape), space.dtype)[3], "copy": np.copyto}
            statements["plain copy"] = "copy(row, value)"
        subjects = {
            name: repeating(partial(timeit.Timer(statement, globals=names).timeit, 200), 200)
            for name, statement in statements.items()
        }
        results[key] = {name: 1e9 / rate for name, rate in options.measure(subjects).items()}
    return results


def anatomy(options: Options) -> Results:
    """Nanoseconds of one step of 16 envs. The first four are timed in one process."""
    results = {}
    for key in options.workloads(["floats", "info", "nested", "frames"]):
        env_fns = [WORKLOADS[key].make] * ENVS
        with VECTOR_ENVS["in_process"](env_fns) as envs, VECTOR_ENVS["auto"](env_fns) as parallel:
            envs.reset()
            env = env_fns[0]()
            bare = timeit.Timer("step(0)", globals={"step": env.step})
            subjects = {
                "env.step x 16": repeating(partial(bare.timeit, 100 * ENVS), 100 * ENVS),
                "send": phase_of_step(envs, 0),
                "worker loop": phase_of_step(envs, 1),
                "collect": phase_of_step(envs, 2),
                "whole step, auto": stepping(parallel),
            }
            results[key] = {name: 1e9 * ENVS / r for name, r in options.measure(subjects).items()}
    return results


def phase_of_step(envs: Any, phase: int) -> Subject:
    engine = envs._engine
    actions, clock = envs.action_space.sample(), time.perf_counter

    def run(seconds: float) -> float:
        spent, steps, end = 0.0, 0, clock() + seconds
        while (start := clock()) < end:
            engine.step(actions)
            sent = clock()
            engine.wait()
            stepped = clock()
            engine.take()
            times = start, sent, stepped, clock()
            spent += times[phase + 1] - times[phase]
            steps += envs.num_envs
        return steps / spent

    return run


def idle(options: Options) -> Results:
    """Millionths of a core that all of the idle workers and their helpers use."""
    with VECTOR_ENVS["per_env"]([WORKLOADS["floats"].make] * ENVS) as envs:
        stepping(envs)(WINDOW)
        family = [*psutil.Process(envs.worker_pids[0]).parents()[:2], *envs.processes]

        def used() -> int:
            return sum(int(Path(f"/proc/{p.pid}/schedstat").read_text().split()[0]) for p in family)

        before = used()
        time.sleep(options.windows)
        return {"floats": {"per_env": (used() - before) / options.windows / 1e3}}


def scaling(options: Options) -> Results:
    """Memory per env and time per env step, as the number of envs grows."""
    results: Results = {}
    for key in options.workloads(["floats", "cartpole"]):
        with contextlib.ExitStack() as stack:
            subjects = {}
            for n, name in itertools.product((16, 160, 1600), ("auto", "ceiling")):
                before, row = total_pss(), f"{key} x {n}"
                subjects[row, name] = stack.enter_context(SUBJECTS[name](WORKLOADS[key], n))
                subjects[row, name](WINDOW)
                results.setdefault(row, {})[f"{name} KiB"] = (total_pss() - before) / n / 1024
            for (row, name), rate in options.measure(subjects).items():
                results[row][f"{name} ns"] = 1e9 / rate
    return results


def startup(options: Options) -> Results:
    """Under fork: time until the first reset returns, and the PSS of all processes."""
    results: Results = {}
    for key in options.workloads(["floats", "camera", "cartpole", "cheetah"]):
        samples: dict[str, list[float]] = {}
        WORKLOADS[key].make().close()  # or the first subject would pay for the imports
        for name in ["auto", "per_env", "async"] * options.windows:
            start = time.perf_counter()
            envs = VECTOR_ENVS[name]([WORKLOADS[key].make] * ENVS, context="fork")
            envs.reset()
            samples.setdefault(f"{name} ms", []).append(1e3 * (time.perf_counter() - start))
            stepping(envs)(0.05)
            samples.setdefault(f"{name} MiB", []).append(total_pss() / 2**20)
            envs.close()
            del envs
        results[key] = {name: statistics.median(found) for name, found in samples.items()}
    return results


def total_pss() -> int:
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.memory_full_info().pss for process in family)
