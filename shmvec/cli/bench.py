"""Find where an env's time goes, and the fastest way to step it on this machine."""

import argparse
import dataclasses
import json
import math
import time
from typing import IO, Any

from rich.table import Table

from shmvec.cli import common
from shmvec.cli.keywords import as_arguments
from shmvec.diagnostics import layers
from shmvec.diagnostics.contenders import (
    ASYNC,
    SYNC,
    Contender,
    Race,
    as_keywords,
    contenders_for,
    fastest,
)
from shmvec.diagnostics.independence import Independence
from shmvec.system.resources import idle_cpus, usable_cpus
from shmvec.wrappers import versions

_SECONDS = 10
_UNSTEADY = 0.2  # with a larger spread of the timings, settings cannot be told apart
_ROUNDS_NEEDED = 2  # one to warm up and one to time


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_env_arguments(parser)
    parser.add_argument("--num-envs", type=common.positive(int), default=16, help="default: 16")
    parser.add_argument(
        "--seconds",
        type=common.positive(float),
        help=f"for the whole run; default: {_SECONDS}, or what it takes to start every setting",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(arguments: argparse.Namespace, out: IO[str]) -> int:
    began, n, seconds = time.monotonic(), arguments.num_envs, arguments.seconds or _SECONDS
    target = common.find_env(arguments.env, arguments.env_kwargs)
    taken = usable_cpus() - idle_cpus(min(0.2, seconds / 10))
    try:
        profile = layers.profile(target.make, min(0.5, seconds / 10))
        slowest = profile.imports + profile.start + profile.step
        independence = Independence(target.make, seconds / 10, slowest)
        contenders = contenders_for(n)
        for each in contenders:
            if each.shares and independence.objection:
                each.error = "the env needs a process of its own"
        possible = [each for each in contenders if not each.error]
        needs = [_seconds_needed(profile, n, each.processes) for each in possible]
        if arguments.seconds is None:
            seconds = max(seconds, _seconds_for(needs))
        else:
            _leave_out(possible, needs, began + seconds - time.monotonic())
        race = Race([target.make] * n, independence, profile.round, seconds / 10)
        race.run(contenders, deadline=began + 0.95 * seconds)
    except common.UsageError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise common.UsageError(f"cannot step {target.name}: {cause}") from None

    rates = {each.name: each.rate.median for each in contenders if each.rate}
    best = fastest(contenders, independence)
    watched = next((each for each in contenders if each.waits), best)
    waits = watched.waits
    report = {
        "env": target.name,
        "num_envs": n,
        "cpus": usable_cpus(),
        "layers": [dataclasses.asdict(layer) for layer in profile.layers],
        "wrappers": None if versions.IS_TESTED else versions.UNTESTED_NOTE,
        "results": [_row(each, rates) for each in sorted(contenders, key=_place_in_table)],
        "sharing": independence.verdict,
        "waiting": waits and dataclasses.asdict(waits),
        "advice": waits
        and f"With {as_keywords(watched.options or {})}, {waits.summary}. {waits.advice}",
        "warning": _warning(contenders, taken, profile),
        "fastest": _call(target, n, best.options or {}),
    }
    if arguments.json:
        print(json.dumps(report, indent=2), file=out)
    else:
        _show(report, out)
    return 0


def _seconds_needed(profile: layers.Profile, envs: int, processes: int) -> float:
    each = profile.imports + math.ceil(envs / processes) * (
        profile.start + (1 + _ROUNDS_NEEDED * profile.round) * profile.step
    )
    return each * max(1, profile.computing * processes / usable_cpus())


def _seconds_for(needs: list[float]) -> int:
    """The length of a benchmark that has room to time each contender several times."""
    return math.ceil(1.5 * sum(needs) + 1)


def _leave_out(contenders: list[Contender], needs: list[float], seconds: float) -> None:
    """Gives an error to each contender that does not fit into `seconds`. The first two stay."""
    left = 0.8 * seconds - sum(needs[:2])
    for contender, need in zip(contenders[2:], needs[2:], strict=True):
        if need <= max(left, 0.1):
            left -= need
        else:
            contender.error = f"no time for it; --seconds {_seconds_for(needs)} has room for all"


def _place_in_table(contender: Contender) -> int:
    first = SYNC, ASYNC, "shmvec num_workers=None"
    return first.index(contender.name) if contender.name in first else len(first)


def _row(contender: Contender, rates: dict[str, float]) -> dict[str, Any]:
    rate = contender.rate
    return {
        "name": contender.name,
        "steps_per_second": rate and rate.median,
        "spread": rate and rate.spread,
        "vs_sync": rate.median / rates[SYNC] if rate and SYNC in rates else None,
        "vs_async": rate.median / rates[ASYNC] if rate and ASYNC in rates else None,
        "error": contender.error,
    }


def _warning(contenders: list[Contender], taken: float, profile: layers.Profile) -> str | None:
    spreads = [each.rate.spread for each in contenders if each.rate]
    typical = sorted(spread or 0 for spread in spreads)[len(spreads) // 2]
    busy = "this machine is too busy to tell close figures apart"
    warnings = []
    if taken >= max(0.5, usable_cpus() / 8):
        warnings.append(f"{busy}: others were using {taken:.1f} of its CPUs")
    elif typical > _UNSTEADY:
        warnings.append(f"{busy}: the figures spread by {typical:.0%}")
    if None in spreads:
        warnings.append("a figure without a spread was timed only once: raise --seconds")
    if profile.unseen_reset:
        warnings.append(
            f"a reset takes {1e3 * profile.unseen_reset:,.1f} ms, which the figures may leave out: "
            "no episode ended while one env was timed"
        )
    return "; ".join(warnings) or None


def _call(target: common.Target, num_envs: int, options: dict[str, Any]) -> str:
    env_kwargs = as_arguments(target.kwargs)
    if target.env_id is None:
        factory = target.name.replace(":", ".")
        if env_kwargs:
            factory = f"lambda: {factory}({', '.join(env_kwargs)})"
        return f"shmvec.ShmVectorEnv([{factory}] * {num_envs}, {as_keywords(options)})"
    arguments = [json.dumps(target.env_id), f"num_envs={num_envs}", *env_kwargs]
    if options != {"num_workers": target.num_workers}:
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
