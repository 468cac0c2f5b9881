"""Find where an env's time goes, and the fastest way to step it on this machine."""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import time
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from rich.table import Table

from shmvec.cli import common, layers, timing, waiting
from shmvec.cli.independence import Independence, record_run
from shmvec.cli.keywords import as_arguments
from shmvec.fronts.vector import ShmVectorEnv
from shmvec.progress import progress_bar
from shmvec.system.resources import idle_cpus, usable_cpus
from shmvec.wrappers import versions

SYNC, ASYNC = "SyncVectorEnv", "AsyncVectorEnv"

_SECONDS = 10
_UNSTEADY = 0.2  # with a larger spread of the timings, settings cannot be told apart
_ROUNDS_NEEDED = 2  # one to warm up and one to time


@dataclasses.dataclass
class _Contender:
    """One way to step the envs, and what was measured of it: a row in the table of results."""

    name: str
    make: Callable[[list[Any]], Any]
    processes: int  # how many processes step envs side by side
    shares: bool  # whether envs may share a process
    options: dict[str, Any] | None = None  # ShmVectorEnv's options; None for Gymnasium's classes
    rate: timing.Rate | None = None
    error: str | None = None
    # Only shmvec's fastest contender with all envs in workers has this measurement.
    waits: waiting.Waiting | None = None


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
        contenders = _contenders(n)
        for each in contenders:
            if each.shares and independence.objection:
                each.error = "the env needs a process of its own"
        possible = [each for each in contenders if not each.error]
        needs = [_seconds_needed(profile, n, each.processes) for each in possible]
        if arguments.seconds is None:
            seconds = max(seconds, _seconds_for(needs))
        else:
            _leave_out(possible, needs, began + seconds - time.monotonic())
        deadline = began + 0.95 * seconds
        _measure(target, contenders, independence, n, profile.round, deadline, seconds / 10)
    except common.UsageError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise common.UsageError(f"cannot step {target.name}: {cause}") from None

    rates = {each.name: each.rate.median for each in contenders if each.rate}
    fastest = _fastest(contenders, independence)
    watched = next((each for each in contenders if each.waits), fastest)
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
        and f"With {_keywords(watched.options or {})}, {waits.summary}. {waits.advice}",
        "warning": _warning(contenders, taken, profile),
        "fastest": _call(target, n, fastest.options or {}),
    }
    if arguments.json:
        print(json.dumps(report, indent=2), file=out)
    else:
        _show(report, out)
    return 0


def _contenders(envs: int) -> list[_Contender]:
    """The contenders to time, with the most informative first.

    The very first has a process for each env, and gives the results that the others must equal.
    """
    cpus = usable_cpus()

    def ours(processes: int, **options: Any) -> _Contender:
        name = f"shmvec {_keywords(options)}"
        shares = options != {"num_workers": None}
        make = partial(ShmVectorEnv, **options)
        return _Contender(name, make, min(processes, envs), shares, options)

    counts = {count for count in (cpus // 4, cpus // 2, 2 * cpus, 4 * cpus) if 1 < count < envs}
    return [
        ours(envs, num_workers=None),
        ours(cpus, num_workers="auto"),
        _Contender(ASYNC, _async_vector_env, envs, shares=False),
        _Contender(SYNC, SyncVectorEnv, 1, shares=True),
        ours(cpus, num_workers="auto", caller_steps=True),
        ours(1, num_workers=0),
        *(ours(count, num_workers=count) for count in sorted(counts)),
    ]


def _async_vector_env(env_fns: list[Any]) -> AsyncVectorEnv:
    """Makes an AsyncVectorEnv without building a real env in this process.

    AsyncVectorEnv builds the first env in the caller, for its spaces, before it forks. Here it gets
    a stand-in with the same spaces instead.
    """
    stand_in, caller, first = Env[Any, Any](), os.getpid(), env_fns[0]
    with ShmVectorEnv([first]) as one:
        stand_in.observation_space = one.single_observation_space
        stand_in.action_space, stand_in.metadata = one.single_action_space, {}
    env_fns = [lambda: stand_in if os.getpid() == caller else first(), *env_fns[1:]]
    try:
        return AsyncVectorEnv(env_fns)
    except (ValueError, TypeError):  # its shared memory refuses spaces without a fixed size
        return AsyncVectorEnv(env_fns, shared_memory=False)


def _seconds_needed(profile: layers.Profile, envs: int, processes: int) -> float:
    each = profile.imports + math.ceil(envs / processes) * (
        profile.start + (1 + _ROUNDS_NEEDED * profile.round) * profile.step
    )
    return each * max(1, profile.computing * processes / usable_cpus())


def _seconds_for(needs: list[float]) -> int:
    """The length of a benchmark that has room to time each contender several times."""
    return math.ceil(1.5 * sum(needs) + 1)


def _leave_out(contenders: list[_Contender], needs: list[float], seconds: float) -> None:
    """Gives an error to each contender that does not fit into `seconds`. The first two stay."""
    left = 0.8 * seconds - sum(needs[:2])
    for contender, need in zip(contenders[2:], needs[2:], strict=True):
        if need <= max(left, 0.1):
            left -= need
        else:
            contender.error = f"no time for it; --seconds {_seconds_for(needs)} has room for all"


def _measure(
    target: common.Target,
    contenders: list[_Contender],
    independence: Independence,
    envs: int,
    together: int,
    deadline: float,
    least: float,
) -> None:
    """Makes all of the vector envs, then times them in turn, for `least` seconds or more.

    A ShmVectorEnv whose envs share a process is only timed if it gives the same results as the
    first contender, which has a process for each env.
    """
    chosen = [each for each in contenders if not each.error]
    subjects, opened = {}, {}
    with contextlib.ExitStack() as stack:
        report = stack.enter_context(progress_bar("timing", 2))  # starting the envs is half
        for started, each in enumerate(sorted(chosen, key=_place_at_start), 1):
            try:
                with common.quiet_logger() if each.shares else contextlib.nullcontext():
                    made = each.make([target.make] * envs)
                # AsyncVectorEnv's close() can hang, unless it terminates the workers.
                stack.callback(made.close, terminate=each.name == ASYNC)
                if each is chosen[0]:
                    separate = record_run(made, least / 10)
                elif each.shares and each.options:
                    each.error = independence.change(separate, made)
                if not each.error:
                    subject = timing.stepping(made, together=together)
                    # A contender that cannot step fails here, where that does not stop the others
                    # from being timed.
                    made.step(made.action_space.sample())
                    subjects[each.name], opened[each.name] = subject, made
            except Exception as error:
                if each is chosen[0]:
                    raise
                each.error = f"{type(error).__name__}: {error}"
            report(started / len(chosen))
        seconds = max(deadline - least / 2 - time.monotonic(), least)
        rates = timing.measure(subjects, seconds, lambda used: report(1 + used))
        for each in chosen:
            each.rate = rates.get(each.name)
        in_workers = [each for each in chosen if _place_at_start(each) == 0]
        if (fastest := _fastest(in_workers, independence)).name in opened:
            fastest.waits = waiting.measure(opened[fastest.name], together, least / 2)


def _fastest(contenders: list[_Contender], independence: Independence) -> _Contender:
    """The fastest of shmvec's contenders, among those that are known to be safe for this env."""
    safe = [c for c in contenders if c.options and not (c.shares and independence.unknown)]
    return max(safe, key=lambda each: each.rate.median if each.rate else 0)


def _place_at_start(contender: _Contender) -> int:
    """A key that sorts the contenders into the order in which they are started.

    Those that build envs in this process come last. With OpenGL, a process that is forked after an
    env has been built here would hang.
    """
    options = contender.options or {}
    if contender.name == SYNC or options.get("num_workers") == 0:
        return 3
    return 2 if "caller_steps" in options else int(contender.name == ASYNC)


def _place_in_table(contender: _Contender) -> int:
    first = SYNC, ASYNC, "shmvec num_workers=None"
    return first.index(contender.name) if contender.name in first else len(first)


def _row(contender: _Contender, rates: dict[str, float]) -> dict[str, Any]:
    rate = contender.rate
    return {
        "name": contender.name,
        "steps_per_second": rate and rate.median,
        "spread": rate and rate.spread,
        "vs_sync": rate.median / rates[SYNC] if rate and SYNC in rates else None,
        "vs_async": rate.median / rates[ASYNC] if rate and ASYNC in rates else None,
        "error": contender.error,
    }


def _warning(contenders: list[_Contender], taken: float, profile: layers.Profile) -> str | None:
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


def _keywords(options: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in options.items()).replace("'", '"')


def _call(target: common.Target, num_envs: int, options: dict[str, Any]) -> str:
    env_kwargs = as_arguments(target.kwargs)
    if target.env_id is None:
        factory = target.name.replace(":", ".")
        if env_kwargs:
            factory = f"lambda: {factory}({', '.join(env_kwargs)})"
        return f"shmvec.ShmVectorEnv([{factory}] * {num_envs}, {_keywords(options)})"
    arguments = [json.dumps(target.env_id), f"num_envs={num_envs}", *env_kwargs]
    if options != {"num_workers": target.num_workers}:
        arguments.append(f"vector_kwargs=dict({_keywords(options)})")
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
