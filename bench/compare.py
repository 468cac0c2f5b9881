"""shmvec beside its peers. Prints tables, and writes results.json and a chart.

python bench/compare.py [SUITE ...] [--only WORKLOAD ...] [--subjects NAME ...]
"""

import argparse
import json
import platform
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from batches import batches, batches_memory
from chart import draw_chart
from collection import sb3_atari, sb3_collection, sb3_learning
from fronts import evaluation, managers, sb3, tianshou
from many_agents import agents, crowds
from recorders import recording, recording_day, recording_many
from rich.console import Console
from rich.table import Table
from rollouts import rollouts
from snapshots import snapshots
from subjects import SUBJECTS
from suites import (
    Options,
    Results,
    anatomy,
    busy,
    idle,
    policy,
    scaling,
    serial,
    startup,
    throughput,
    unequal,
    writes,
)
from training import training, uneven_training
from workloads import WORKLOADS, WRAPPED
from wrapping import stacks, wrappers

from shmvec.system.resources import usable_cpus

# Those that must not see torch or EnvPool in the process come first.
SUITES: dict[str, Callable[[Options], Results]] = {
    suite.__name__: suite
    for suite in (
        startup,
        scaling,
        idle,
        writes,
        anatomy,
        serial,
        batches,
        batches_memory,
        snapshots,
        unequal,
        busy,
        managers,
        recording,
        recording_many,
        recording_day,
        crowds,
        policy,
        agents,
        sb3,
        sb3_collection,
        sb3_atari,
        sb3_learning,
        tianshou,
        rollouts,
        evaluation,
        training,
        uneven_training,
        wrappers,
        stacks,
        throughput,
    )
}


ROLLOUTS = "sleeping", "crafter", "breakout"  # workloads of that suite alone


def show(title: str, results: Results) -> None:
    columns = list({name: None for row in results.values() for name in row})
    table = Table("", *columns, title=title)
    for key, row in results.items():
        table.add_row(
            key,
            *(f"{row[name]:,.{row[name] < 100:d}f}" if name in row else "-" for name in columns),
        )
    Console(width=160).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, *WRAPPED, *ROLLOUTS])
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
            report[name] = suite(Options(options.windows, options.only, options.subjects))
            show(f"{name}: {suite.__doc__}", report[name])
            (options.out / "results.json").write_text(json.dumps(report, indent=1) + "\n")
    if "throughput" in report and not options.subjects:
        draw_chart(report["throughput"], options.out / "throughput.png")


if __name__ == "__main__":
    main()
