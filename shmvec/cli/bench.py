"""Find where an env's time goes, and the fastest way to step it on this machine."""

import argparse
import json
from typing import IO, Any

from rich.table import Table

from shmvec.cli import common
from shmvec.cli.keywords import as_arguments
from shmvec.diagnostics.bench import SECONDS, bench
from shmvec.diagnostics.contenders import BATCHED, as_keywords
from shmvec.errors import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_env_arguments(parser)
    parser.add_argument("--num-envs", type=common.positive(int), default=16, help="default: 16")
    parser.add_argument(
        "--seconds",
        type=common.positive(float),
        help=f"for the whole run; default: {SECONDS}, or what it takes to start every setting",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(arguments: argparse.Namespace, out: IO[str]) -> int:
    target = common.find_env(arguments.env, arguments.env_kwargs, may_be_batched=True)
    try:
        measured, options = bench(target.make, arguments.num_envs, arguments.seconds, target.spec)
    except UsageError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(f"cannot step {target.name}: {cause}") from None

    report = {"env": target.name, **measured, "fastest": _call(target, arguments.num_envs, options)}
    if arguments.json:
        print(json.dumps(report, indent=2), file=out)
    else:
        _show(report, out)
    return 0


def _call(target: common.Target, num_envs: int, options: dict[str, Any]) -> str:
    env_kwargs = as_arguments(target.kwargs)
    if target.env_id is None:
        factory = target.name.replace(":", ".")
        if env_kwargs:
            factory = f"lambda: {factory}({', '.join(env_kwargs)})"
        return f"shmvec.ShmVectorEnv([{factory}] * {num_envs}, {as_keywords(options)})"
    arguments = [json.dumps(target.env_id), f"num_envs={num_envs}", *env_kwargs]
    if options == BATCHED:
        arguments.append(as_keywords(options))
    elif options != {"num_workers": target.num_workers}:
        arguments.append(f"vector_kwargs=dict({as_keywords(options)})")
    return f"shmvec.make_vec({', '.join(arguments)})"


def _show(report: dict[str, Any], out: IO[str]) -> None:
    total = sum(layer["microseconds"] for layer in report["layers"])
    rows = [layer | {"share": layer["microseconds"] / total} for layer in report["layers"]]
    columns = {
        "microseconds": ("us", "{:,.1f}"),
        "share": ("share", "{:.0%}"),
        "compiled": ("faster, with equal results", "{}"),
    }
    if rows:
        _print_table(f"{report['env']}: one step of one env, in microseconds", columns, rows, out)
    if report["wrappers"]:
        print(f"{report['wrappers']}.", file=out)
    columns = {
        "steps_per_second": ("steps/s", "{:,.0f}"),
        "spread": ("spread", "{:.0%}"),
        "vs_sync": ("x Sync", "{:.2f}"),
        "vs_async": ("x Async", "{:.2f}"),
    }
    title = f"{report['env']}: {report['num_envs']} envs on {report['cpus']} CPUs"
    _print_table(title, columns, report["results"], out)
    for row in report["results"]:
        if row["error"]:
            print(f"{row['name']} is not measured: {row['error']}", file=out)
    print(f"{report['sharing'].rstrip('.')}.", file=out)
    if report["advice"]:
        print(f"{report['advice']}.", file=out)
    if report["warning"]:
        print(f"Warning: {report['warning']}.", file=out)
    print(f"The fastest of shmvec's settings that were measured:\n{report['fastest']}", file=out)


def _print_table(
    title: str, columns: dict[str, tuple[str, str]], rows: list[dict[str, Any]], out: IO[str]
) -> None:
    table = Table(title=title)
    table.add_column("", overflow="fold")
    for heading, _ in columns.values():
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        cells = ["" if row[key] is None else f.format(row[key]) for key, (_, f) in columns.items()]
        table.add_row(row["name"], *cells)
    common.console(out).print(table)
