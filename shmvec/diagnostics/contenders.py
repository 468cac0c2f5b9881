"""The ways to step an env that `bench` compares, and how it times them against each other."""

import contextlib
import dataclasses
import os
import statistics
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium import Env
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from shmvec.diagnostics import timing, waiting
from shmvec.diagnostics.independence import Independence
from shmvec.diagnostics.runs import RandomRun, numbered, quiet_logger
from shmvec.fronts.registration import make_vec
from shmvec.fronts.vector import ShmVectorEnv
from shmvec.progress import progress_bar
from shmvec.system.resources import usable_cpus

SYNC, ASYNC = "SyncVectorEnv", "AsyncVectorEnv"
BATCHED = {"vectorization_mode": "vector_entry_point"}
ONE_BATCH = "vector_entry_point, in one process"

_ASYNC_CLOSE_SECONDS = 5.0


@dataclasses.dataclass
class Contender:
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
    differs: bool = False  # its spaces are not the first contender's, so it does other work


def contenders_for(envs: int) -> list[Contender]:
    """The contenders to time, with the most informative first.

    The very first has a process for each env, and gives the results that the others must equal.
    """
    cpus = usable_cpus()

    def ours(processes: int, **options: Any) -> Contender:
        name = f"shmvec {as_keywords(options)}"
        shares = options != {"num_workers": None}
        make = partial(ShmVectorEnv, **options)
        return Contender(name, make, min(processes, envs), shares, options)

    counts = {count for count in (cpus // 4, cpus // 2, 2 * cpus, 4 * cpus) if 1 < count < envs}
    return [
        ours(envs, num_workers=None),
        ours(cpus, num_workers="auto"),
        Contender(ASYNC, _async_vector_env, envs, shares=False),
        Contender(SYNC, lambda env_fns: SyncVectorEnv(numbered(env_fns)), 1, shares=True),
        ours(cpus, num_workers="auto", caller_steps=True),
        ours(1, num_workers=0),
        *(ours(count, num_workers=count) for count in sorted(counts)),
    ]


def batched_contenders(spec: EnvSpec, envs: int) -> list[Contender]:
    """The id's own vector env, split among the CPUs and in one piece."""
    options: Any = BATCHED
    ours, theirs = (partial(each, spec, envs, **options) for each in (make_vec, gymnasium.make_vec))
    processes = min(envs, usable_cpus())
    return [
        Contender("shmvec vector_entry_point", lambda _: ours(), processes, False, BATCHED),
        Contender(ONE_BATCH, lambda _: theirs(), 1, shares=False),
    ]


def as_keywords(options: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in options.items()).replace("'", '"')


def fastest(contenders: list[Contender], independence: Independence | None) -> Contender:
    """The fastest of shmvec's contenders, among those that are known to be safe for this env."""
    may_share = independence is not None and not independence.unknown
    safe = [c for c in contenders if c.options and not c.differs and (may_share or not c.shares)]
    return max(safe, key=lambda each: each.rate.median if each.rate else 0)


class Race:
    """Times the contenders, with at most three vector envs open at once.

    The first contender stays open, and the others take turns with it in pairs. Their rates are
    scaled by the first one's, so that a change in the machine's speed between pairs cancels out.

    `together` is the number of steps that are timed as one, and `least` the seconds that all timing
    gets even if the deadline has passed.
    """

    def __init__(
        self, env_fns: list[Any], independence: Independence | None, together: int, least: float
    ) -> None:
        self._env_fns, self._independence = env_fns, independence
        self._together, self._least = together, least
        self._opened: dict[str, Any] = {}

    def run(self, contenders: list[Contender], deadline: float) -> None:
        """Gives each contender a rate or an error. An error of the first one is raised."""
        first, *others = [each for each in contenders if not each.error]
        others.sort(key=_place_at_start)
        pairs = [others[place : place + 2] for place in range(0, len(others), 2)] or [[]]
        firsts: list[timing.Rate] = []
        with progress_bar("timing", len(pairs)) as report, contextlib.ExitStack() as stack:
            self._open(first, stack)
            self._spaces = _spaces_of(self._opened[first.name])
            if self._independence:
                self._separate = RandomRun(self._opened[first.name], self._least / 10)
            first.rate, timed, began = timing.Rate(1, None), 0.0, time.monotonic()
            for done, pair in enumerate(pairs):
                with contextlib.ExitStack() as inner:
                    running = [each for each in pair if self._try_to_open(each, inner)]
                    # Each later pair is expected to need as long to start as the earlier ones.
                    now, later = time.monotonic(), len(pairs) - done - 1
                    left = deadline - now - (now - began - timed) / (done + 1) * later
                    seconds = max((left - self._least / 2) / (later + 1), self._least / len(pairs))
                    firsts.append(self._time(first, running, seconds, done, report))
                    timed += time.monotonic() - now
                    self._watch_fastest(contenders)
        usual = statistics.median(rate.median for rate in firsts)
        first.rate = timing.Rate(1, statistics.median(rate.spread or 0 for rate in firsts) or None)
        for each in contenders:
            each.rate = each.rate and each.rate._replace(median=each.rate.median * usual)

    def _open(self, contender: Contender, stack: contextlib.ExitStack) -> None:
        with quiet_logger() if contender.shares else contextlib.nullcontext():
            made = self._opened[contender.name] = contender.make(self._env_fns)
        stack.callback(self._opened.pop, contender.name)
        stack.callback(partial(_close_async, made) if contender.name == ASYNC else made.close)

    def _try_to_open(self, contender: Contender, stack: contextlib.ExitStack) -> bool:
        """Returns whether the contender can be timed, and otherwise gives it an error.

        A ShmVectorEnv whose envs share a process must give the first contender's results.
        """
        try:
            self._open(contender, stack)
            made = self._opened[contender.name]
            contender.differs = contender.options == BATCHED and _spaces_of(made) != self._spaces
            if contender.shares and contender.options and self._independence:
                contender.error = self._independence.change(self._separate, made)
            if not contender.error:  # a failing step must not stop the others from being timed
                made.reset(seed=0)
                made.step(made.action_space.sample())
        except Exception as error:
            contender.error = f"{type(error).__name__}: {error}"
        return not contender.error

    def _time(
        self, first: Contender, others: list[Contender], seconds: float, done: int, report: Any
    ) -> timing.Rate:
        """Gives `others` their rates as multiples of the first one's, and returns that rate."""
        subjects = {
            each.name: timing.stepping(self._opened[each.name], together=self._together)
            for each in (first, *others)
        }
        rates = timing.measure(subjects, seconds, lambda used: report(done + used))
        for each in others:
            rate = rates[each.name]
            each.rate = rate._replace(median=rate.median / rates[first.name].median)
        return rates[first.name]

    def _watch_fastest(self, contenders: list[Contender]) -> None:
        """Measures what the fastest so far waits for, of those that have all envs in workers."""
        in_workers = [each for each in contenders if _place_at_start(each) == 0]
        best = fastest(in_workers, self._independence)
        if best.waits is None:
            for each in contenders:
                each.waits = None
            best.waits = waiting.measure(self._opened[best.name], self._together, self._least / 2)


def _spaces_of(envs: Any) -> tuple[Any, Any]:
    return envs.single_observation_space, envs.single_action_space


def _place_at_start(contender: Contender) -> int:
    """A key that sorts the contenders into the order in which they are started.

    Those that build envs in this process come last. With OpenGL, a process that is forked after an
    env has been built here would hang.
    """
    options = contender.options or {}
    if contender.name in (SYNC, ONE_BATCH) or options.get("num_workers") == 0:
        return 3
    return 2 if "caller_steps" in options else int(contender.name == ASYNC)


def _async_vector_env(env_fns: list[Any]) -> AsyncVectorEnv:
    """Makes an AsyncVectorEnv without building a real env in this process.

    AsyncVectorEnv builds the first env in the caller, for its spaces, before it forks. Here it gets
    a stand-in with the same spaces instead.
    """
    stand_in, caller = Env[Any, Any](), os.getpid()
    with ShmVectorEnv(env_fns[:1]) as one:
        stand_in.observation_space = one.single_observation_space
        stand_in.action_space, stand_in.metadata = one.single_action_space, {}
    first, *others = numbered(env_fns)
    env_fns = [lambda: stand_in if os.getpid() == caller else first(), *others]
    try:
        return AsyncVectorEnv(env_fns)
    except (ValueError, TypeError):  # its shared memory refuses spaces without a fixed size
        return AsyncVectorEnv(env_fns, shared_memory=False)


def _close_async(envs: AsyncVectorEnv) -> None:
    """Has the envs closed, but kills their workers if that hangs, as AsyncVectorEnv's close can."""

    def kill() -> None:
        for process in envs.processes:
            process.kill()

    timer = threading.Timer(_ASYNC_CLOSE_SECONDS, kill)
    timer.start()
    try:
        with contextlib.suppress(Exception):
            envs.close(timeout=0)
    finally:
        timer.cancel()
        timer.join()
        envs.close(terminate=True)
