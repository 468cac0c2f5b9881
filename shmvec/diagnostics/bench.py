"""`bench`, which finds where an env's time goes, and the fastest way to step it."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

from gymnasium.envs.registration import EnvSpec

from shmvec.diagnostics import layers
from shmvec.diagnostics.contenders import (
    ASYNC,
    ONE_BATCH,
    SYNC,
    Contender,
    Race,
    as_keywords,
    batched_contenders,
    contenders_for,
    fastest,
)
from shmvec.diagnostics.independence import Independence
from shmvec.system.resources import idle_cpus, usable_cpus
from shmvec.wrappers import versions

SECONDS = 10
_UNSTEADY = 0.2  # with a larger spread of the timings, settings cannot be told apart
_ROUNDS_NEEDED = 2  # one to warm up and one to time


def bench(
    make: Callable[[], Any], n: int, limit: float | None, spec: EnvSpec | None = None
) -> tuple[dict[str, Any], Any]:
    """Times `n` envs of `make` in several ways, within `limit` seconds if that is not None.

    If the env's `spec` has a vector entry point, that is timed too. Returns what
    `shmvec bench --json` prints, and the fastest options for ShmVectorEnv or `make_vec`.
    """
    if spec is not None and spec.entry_point is None:
        return _bench_batches(spec, n, limit or SECONDS)
    began, seconds = time.monotonic(), limit or SECONDS
    taken = usable_cpus() - idle_cpus(min(0.2, seconds / 10))
    profile = layers.profile(make, min(0.5, seconds / 10))
    slowest = profile.imports + profile.start + profile.step
    independence = Independence(make, seconds / 10, slowest)
    contenders = contenders_for(n)
    if spec is not None and spec.vector_entry_point is not None:
        contenders[4:4] = batched_contenders(spec, n)
    for each in contenders:
        if each.shares and independence.objection:
            each.error = "the env needs a process of its own"
    possible = [each for each in contenders if not each.error]
    needs = [_seconds_needed(profile, n, each.processes) for each in possible]
    if limit is None:
        seconds = max(seconds, _seconds_for(needs))
    else:
        _leave_out(possible, needs, began + seconds - time.monotonic())
    race = Race([make] * n, independence, profile.round, seconds / 10)
    race.run(contenders, deadline=began + 0.95 * seconds)
    return _report(n, contenders, taken, profile, independence)


def _bench_batches(spec: EnvSpec, n: int, seconds: float) -> tuple[dict[str, Any], Any]:
    """For an id that has no single env."""
    deadline, contenders = time.monotonic() + 0.95 * seconds, batched_contenders(spec, n)
    taken = usable_cpus() - idle_cpus(min(0.2, seconds / 10))
    Race([], None, 1, seconds / 10).run(contenders, deadline)
    return _report(n, contenders, taken, None, None)


def _report(
    n: int,
    contenders: list[Contender],
    taken: float,
    profile: layers.Profile | None,
    independence: Independence | None,
) -> tuple[dict[str, Any], Any]:
    rates = {each.name: each.rate.median for each in contenders if each.rate}
    best = fastest(contenders, independence)
    watched = next((each for each in contenders if each.waits), best)
    waits = watched.waits
    report = {
        "num_envs": n,
        "cpus": usable_cpus(),
        "layers": [dataclasses.asdict(layer) for layer in profile.layers] if profile else [],
        "wrappers": None if versions.IS_TESTED else versions.UNTESTED_NOTE,
        "results": [_row(each, rates) for each in sorted(contenders, key=_place_in_table)],
        "sharing": independence.verdict if independence else "The id has only batched envs",
        "waiting": waits and dataclasses.asdict(waits),
        "advice": waits
        and f"With {as_keywords(watched.options or {})}, {waits.summary}. {waits.advice}",
        "warning": _warning(contenders, taken, profile),
    }
    return report, best.options or {}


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


def _warning(
    contenders: list[Contender], taken: float, profile: layers.Profile | None
) -> str | None:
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
    if any(each.differs for each in contenders):
        warnings.append("the vector_entry_point has other spaces, so it does other work")
    elif max(contenders, key=lambda each: each.rate.median if each.rate else 0).name == ONE_BATCH:
        warnings.append("with so few envs, gymnasium.make_vec in one process is the fastest")
    if profile and profile.unseen_reset:
        warnings.append(
            f"a reset takes {1e3 * profile.unseen_reset:,.1f} ms, which the figures may leave out: "
            "no episode ended while one env was timed"
        )
    return "; ".join(warnings) or None
