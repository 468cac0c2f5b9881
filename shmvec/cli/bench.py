"""Find the fastest way to step an env on this machine."""

import argparse
import contextlib
import json
import time
from functools import partial
from typing import IO, Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from rich.table import Table

from shmvec.cli import common, timing
from shmvec.fronts.vector import ShmVectorEnv
from shmvec.system.resources import usable_cpus

SYNC, ASYNC = "SyncVectorEnv", "AsyncVectorEnv"

_SETTINGS: list[dict[str, Any]] = [
    {"num_workers": None},
    {"num_workers": "auto"},
    {"num_workers": "auto", "caller_steps": True},
    {"num_workers": 0},
]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--num-envs", type=common.positive(int), default=16, help="default: 16")
    parser.add_argument(
        "--seconds", type=common.positive(float), default=10, help="for all subjects; default: 10"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace, out: IO[str]) -> int:
    target = common.find_env(arguments.env)
    settings = {f"shmvec {_keywords(options)}": options for options in _SETTINGS}
    # Gymnasium's come last, so that ours are not forked with a copy of SyncVectorEnv's envs.
    makers: dict[str, Any] = {name: partial(ShmVectorEnv, **s) for name, s in settings.items()}
    makers |= {ASYNC: _async_vector_env, SYNC: SyncVectorEnv}
    rates, errors = _measure(target, makers, arguments.num_envs, arguments.seconds)
    if not settings.keys() & rates.keys():
        raise common.UsageError(f"cannot step {target.name}: {next(iter(errors.values()))}")

    fastest = max(settings.keys() & rates.keys(), key=rates.__getitem__)
    rows = [
        {
            "name": name,
            "steps_per_second": rates.get(name),
            "vs_sync": rates[name] / rates[SYNC] if {name, SYNC} <= rates.keys() else None,
            "vs_async": rates[name] / rates[ASYNC] if {name, ASYNC} <= rates.keys() else None,
            "error": errors.get(name),
        }
        for name in (SYNC, ASYNC, *settings)
    ]
    report = {
        "env": target.name,
        "num_envs": arguments.num_envs,
        "cpus": usable_cpus(),
        "results": rows,
        "fastest": _call(target, arguments.num_envs, settings[fastest]),
    }
    if arguments.json:
        print(json.dumps(report, indent=2), file=out)
    else:
        _show(report, out)
    return 0


def _async_vector_env(env_fns: list[Any]) -> AsyncVectorEnv:
    try:
        return AsyncVectorEnv(env_fns)
    except (ValueError, TypeError):  # its shared memory refuses spaces without a fixed size
        return AsyncVectorEnv(env_fns, shared_memory=False)


def _measure(
    target: common.Target, makers: dict[str, Any], num_envs: int, seconds: float
) -> tuple[dict[str, float], dict[str, str]]:
    """Makes all of the vector envs, then times them in turn. Start-up counts against `seconds`."""
    subjects, errors = {}, {}
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(common.progress())
        starting = progress.add_task("starting", total=len(makers))
        start = time.monotonic()
        for name, make in makers.items():
            try:
                envs = make([target.make] * num_envs)
                stack.callback(envs.close, terminate=name == ASYNC)  # its close() can hang
                subjects[name] = timing.stepping(envs)
                subjects[name](1e-9)
            except Exception as error:
                subjects.pop(name, None)
                errors[name] = f"{type(error).__name__}: {error}"
                if not subjects:
                    return {}, errors
            progress.update(starting, advance=1, refresh=True)
        task = progress.add_task("stepping", total=1)
        left = max(seconds - (time.monotonic() - start), seconds / 3)
        try:
            rates = timing.compare(
                subjects, left, lambda used: progress.update(task, completed=used, refresh=True)
            )
        except Exception as error:
            return {}, {"": f"{type(error).__name__}: {error}"}
    return rates, errors


def _keywords(options: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in options.items()).replace("'", '"')


def _call(target: common.Target, num_envs: int, options: dict[str, Any]) -> str:
    if target.env_id is None:
        factory = target.name.replace(":", ".")
        return f"shmvec.ShmVectorEnv([{factory}] * {num_envs}, {_keywords(options)})"
    extra = (
        "" if options == {"num_workers": "auto"} else f", vector_kwargs=dict({_keywords(options)})"
    )
    return f"shmvec.make_vec({json.dumps(target.env_id)}, num_envs={num_envs}{extra})"


def _show(report: dict[str, Any], out: IO[str]) -> None:
    table = Table(title=f"{report['env']}: {report['num_envs']} envs on {report['cpus']} CPUs")
    table.add_column("")
    columns = {"steps_per_second": "{:,.0f}", "vs_sync": "{:.2f}", "vs_async": "{:.2f}"}
    for heading in ("steps/s", "x Sync", "x Async"):
        table.add_column(heading, justify="right")
    for row in report["results"]:
        cells = [
            "-" if row[key] is None else form.format(row[key]) for key, form in columns.items()
        ]
        table.add_row(row["name"], *cells)
    common.console(out).print(table)
    for row in report["results"]:
        if row["error"]:
            print(f"{row['name']} failed: {row['error']}", file=out)
    print(f"Fastest:\n{report['fastest']}", file=out)
