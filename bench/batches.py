"""Gymnasium's NumPy CartPole, split among the CPUs and in one piece."""

import contextlib
import itertools
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import gymnasium
from suites import Options, Results, total_pss

import shmvec
from shmvec.diagnostics.timing import Subject, stepping
from shmvec.system.resources import usable_cpus

ENV = "CartPole-v1"
SPLIT = partial(shmvec.make_vec, ENV, vectorization_mode="vector_entry_point")
WAYS = {
    "one process": partial(gymnasium.make_vec, ENV),
    "shmvec": SPLIT,
    "caller_steps": partial(SPLIT, vector_kwargs={"caller_steps": True}),
}


_own: list[Subject] = []  # in a process of the ceiling


def _open(rows: int) -> None:
    _own.append(stepping(WAYS["one process"](num_envs=rows)))


def _run(seconds: float) -> float:
    return _own[0](seconds)


@contextlib.contextmanager
def _free_running(rows: int) -> Iterator[Subject]:
    """The same batches in plain loops, with nothing passed between them, at the slowest's pace."""
    cpus = usable_cpus()
    with multiprocessing.Pool(cpus, _open, [rows // cpus]) as pool:
        yield lambda seconds: cpus * min(pool.map(_run, [seconds] * cpus, 1))


def batches(options: Options) -> Results:
    """Thousands of env steps per second, by the number of rows."""
    results = {}
    for rows in 512, 1024, 2048, 4096, 8192, 65_536, 655_360:
        with contextlib.ExitStack() as stack:
            subjects = {
                name: stepping(stack.enter_context(contextlib.closing(make(num_envs=rows))))
                for name, make in WAYS.items()
            }
            subjects["ceiling"] = stack.enter_context(_free_running(rows))
            results[f"{rows:,}"] = {k: rate / 1e3 for k, rate in options.measure(subjects).items()}
    return results


def batches_memory(options: Options) -> Results:
    """MiB of PSS that the vector env adds to all processes while it steps."""
    results: Results = {}
    for rows, name in itertools.product((65_536, 655_360), WAYS):
        # In a new process, since this one would reuse the memory that an earlier way has freed.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.setdefault(f"{rows:,}", {})[name] = pool.submit(_memory, name, rows).result()
    return results


def _memory(name: str, rows: int) -> float:
    multiprocessing.set_start_method("fork", force=True)
    WAYS["one process"]().close()  # for the imports
    before = total_pss()
    with contextlib.closing(WAYS[name](num_envs=rows)) as envs:
        actions = envs.action_space.sample()
        envs.reset()
        for _ in range(30):
            _held = envs.step(actions)
        return (total_pss() - before) / 2**20
