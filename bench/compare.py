"""shmvec beside its peers. Prints tables, and writes results.json and a chart.

python bench/compare.py [SUITE ...] [--only WORKLOAD ...] [--subjects NAME ...]
"""

import argparse
import contextlib
import json
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
from chart import draw_chart
from rich.console import Console
from rich.table import Table
from subjects import SUBJECTS, VECTOR_ENVS, busy_process
from workloads import WORKLOADS

from shmvec.cli.timing import WINDOW, Subject, compare, repeating, stepping
from shmvec.resources import usable_cpus

ENVS = 16

Results = dict[str, dict[str, float]]


def chosen(options: argparse.Namespace, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if not options.only or key in options.only]


def side_by_side(options: argparse.Namespace, key: str, names: Iterable[str]) -> dict[str, float]:
    workload = WORKLOADS[key]
    with contextlib.ExitStack() as stack:
        subjects = {
            name: stack.enter_context(SUBJECTS[name](workload, ENVS))
            for name in names
            if (not options.subjects or name in options.subjects)
            and (name != "envpool" or workload.envpool)
            and (name, key) != ("subproc", "nested")  # it refuses nested spaces
        }
        return compare(subjects, options.windows * WINDOW * len(subjects))


def throughput(options: argparse.Namespace) -> Results:
    """Env steps per second."""
    return {key: side_by_side(options, key, SUBJECTS) for key in chosen(options, WORKLOADS)}


def busy(options: argparse.Namespace) -> Results:
    """Env steps per second beside a process that never sleeps."""
    names = ["auto", "caller_steps", "per_env", "async"]
    with busy_process():
        return {key: side_by_side(options, key, names) for key in chosen(options, WORKLOADS)}


def policy(options: argparse.Namespace) -> Results:
    """Env steps per second with a torch policy between steps."""
    results = {}
    for key in chosen(options, ["cartpole", "cheetah"]):
        with contextlib.ExitStack() as stack:
            subjects = {}
            for name, make in VECTOR_ENVS.items():
                envs = stack.enter_context(contextlib.closing(make([WORKLOADS[key].make] * ENVS)))
                subjects[name] = with_policy(envs)
            results[key] = compare(subjects, options.windows * WINDOW * len(subjects))
    return results


def with_policy(envs: Any) -> Subject:
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    space, linear, tanh = envs.single_action_space, torch.nn.Linear, torch.nn.Tanh
    inputs, outputs = envs.single_observation_space.shape[0], (space.shape or [space.n])[0]
    layers = linear(inputs, 256), tanh(), linear(256, 256), tanh(), linear(256, int(outputs))
    network = torch.nn.Sequential(*layers).requires_grad_(False)
    observations = envs.reset(seed=0)[0]

    def step() -> None:
        nonlocal observations
        output = network(torch.from_numpy(observations).float())
        observations = envs.step((output if space.shape else output.argmax(1)).numpy())[0]

    return repeating(step, envs.num_envs)


def scaling(options: argparse.Namespace) -> Results:
    """Cost per env with num_workers="auto", as the number of envs grows."""
    results: Results = {}
    for key in chosen(options, ["floats", "cartpole"]):
        with contextlib.ExitStack() as stack:
            subjects = {}
            for n in (16, 160, 1600):
                before = total_pss()
                envs = VECTOR_ENVS["auto"]([WORKLOADS[key].make] * n)
                subjects[f"{key} x {n}"] = subject = stepping(
                    stack.enter_context(contextlib.closing(envs))
                )
                subject(WINDOW)
                results[f"{key} x {n}"] = {"KiB per env": (total_pss() - before) / n / 1024}
            for row, rate in compare(subjects, options.windows * WINDOW * 3).items():
                results[row]["ns per env step"] = 1e9 / rate
    return results


def startup(options: argparse.Namespace) -> Results:
    """Under fork: time until the first reset returns, and the PSS of all processes."""
    results: Results = {}
    for key in chosen(options, ["floats", "camera", "cartpole", "cheetah"]):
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


# Those that must not see torch or EnvPool in the process come first.
SUITES: dict[str, Callable[[argparse.Namespace], Results]] = {
    suite.__name__: suite for suite in (startup, scaling, busy, policy, throughput)
}


def show(title: str, results: Results) -> None:
    columns = list({name: None for row in results.values() for name in row})
    table = Table("", *columns, title=title)
    for key, row in results.items():
        table.add_row(key, *(f"{row[name]:,.0f}" if name in row else "-" for name in columns))
    Console(width=160).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS)
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS)
    parser.add_argument("--windows", type=int, default=9, help="per subject; default: 9")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    report: dict[str, Any] = {
        "machine": {"platform": sys.platform, "arch": platform.machine(), "cpus": usable_cpus()},
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("numpy", "gymnasium", "stable-baselines3", "envpool")},
    }
    options.out.mkdir(parents=True, exist_ok=True)
    for name, suite in SUITES.items():
        if not options.suites or name in options.suites:
            report[name] = suite(options)
            show(f"{name}: {suite.__doc__}", report[name])
            (options.out / "results.json").write_text(json.dumps(report, indent=1) + "\n")
    if "throughput" in report and not options.subjects:
        draw_chart(report["throughput"], options.out / "throughput.png")


if __name__ == "__main__":
    main()
