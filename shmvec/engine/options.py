"""The options that the fronts share: their names, defaults and checks."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import count, islice, pairwise
from typing import Any, Literal

import numpy as np

from shmvec.system.resources import usable_cpus

MAX_ENVS = 65536
MAX_OBJECTIVES = 1 << 20
# `_deal` hands out envs in at most this many rounds. With more, each worker would get shorter runs
# of envs, and two workers would more often write to the same cache line of a batch.
_MOST_ROUNDS = 32

ResetAhead = bool | Sequence[Callable[[], Any]]
Shape = int | Sequence[int] | None
NumWorkers = int | Literal["auto"] | None


@dataclass(frozen=True)
class Options:
    """The options of an engine, which are checked when this object is made.

    A front lists the options that it takes in its own signature, with `Options.name` as the default
    of each.
    """

    num_workers: NumWorkers = None
    caller_steps: bool = False
    context: Any = None
    step_timeout: float | None = None
    reset_timeout: float | None = None
    build_timeout: float | None = None
    close_timeout: float = 60.0
    max_restarts: int = 0
    max_concurrency: int | None = None
    reward_shape: Shape = None
    reset_ahead: ResetAhead = False

    @classmethod
    def among(cls, arguments: Mapping[str, Any], **renamed: Any) -> "Options":
        """Picks the options out of `arguments`, which are the `locals()` of a front's constructor.

        `renamed` holds the options that the front knows by another name.
        """
        names = {field.name for field in fields(cls)}
        return cls(**{name: value for name, value in arguments.items() if name in names} | renamed)

    def __post_init__(self) -> None:
        if not (self.num_workers is None or self._auto):
            check_count("num_workers", self.num_workers, 0, ', None or "auto"')
        check_count("max_restarts", self.max_restarts, 0)
        if self.max_concurrency is not None:
            check_count("max_concurrency", self.max_concurrency, 1, " or None")
        for name in ("step_timeout", "reset_timeout", "build_timeout"):
            if getattr(self, name) is not None:
                check_seconds(name, getattr(self, name), zero=False)
        check_seconds("close_timeout", self.close_timeout)
        checked_shape("reward_shape", self.reward_shape)
        if self.num_workers == 0 and (self.step_timeout or self.reset_timeout):
            raise ValueError("timeouts need worker processes, and num_workers is 0")
        if self.has_spares and self.has_caller:
            raise ValueError("reset_ahead needs all envs in workers, and some are in the caller")

    @property
    def has_caller(self) -> bool:
        """Whether the caller holds envs too."""
        return bool(self.caller_steps or self.num_workers == 0)

    @property
    def has_spares(self) -> bool:
        return bool(self.reset_ahead)

    @property
    def _auto(self) -> bool:
        return isinstance(self.num_workers, str) and self.num_workers.lower() == "auto"

    def share_out(self, envs: int) -> tuple[list[list[int]], int]:
        """Divides that many envs, and their spares if they have any, among the workers.

        Returns each worker's envs (its share), and the number of workers that are processes. If
        there is one more share than that number, the last share is the caller's.
        """
        if not 1 <= envs <= MAX_ENVS:
            raise ValueError(f"the number of envs must be from 1 to {MAX_ENVS}, not {envs}")
        if self.has_spares:  # those have workers of their own
            shares, _ = replace(self, reset_ahead=False).share_out(envs)
            return shares + [[envs + env for env in each] for each in shares], 2 * len(shares)
        local = self.has_caller
        if self.num_workers is None:
            workers = envs
        else:
            workers = min(envs, usable_cpus() if self._auto else int(self.num_workers) + local)
        bounds = [-(-envs * worker // workers) for worker in range(workers + 1)]
        sizes = [stop - start for start, stop in pairwise(bounds)]
        rounds = min(sizes[0], _MOST_ROUNDS) if self._auto else 1
        return _deal(sizes, rounds), workers - local


def _deal(sizes: list[int], rounds: int) -> list[list[int]]:
    """Deals the envs out into shares of the given `sizes`.

    In each round, each worker gets a run of consecutive envs. Several rounds thus split up slow
    envs that are neighbours.

    If slow and fast envs alternate, dealing them out in turn gives one worker all the slow ones. So
    each round starts at another worker, in an order that has no period: the sum of the digits of
    the round's number, written in base `len(sizes)`.
    """
    shares: list[list[int]] = [[] for _ in sizes]
    envs, workers = count(), len(sizes)
    for dealt in range(rounds):
        first = sum(dealt // workers**digit for digit in range(dealt.bit_length()))
        for turn in range(first, first + workers):
            share, size = shares[turn % workers], sizes[turn % workers]
            share += islice(envs, -(-size * (dealt + 1) // rounds) - len(share))
    return shares


def check_count(name: str, value: Any, least: int, alternatives: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer from {least} up{alternatives}, not {value!r}")


def check_seconds(name: str, value: Any, *, zero: bool = True) -> None:
    if not isinstance(value, numbers.Real) or not (float(value) > 0 or (zero and value == 0)):
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")


def checked_shape(name: str, shape: Any) -> tuple[int, ...] | None:
    """Returns `shape` as a tuple, or None if it is the shape of a scalar."""
    axes = () if shape is None else tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    for axis in axes:
        check_count(f"each axis of {name}", axis, 1)
    if len(axes) > 8 or math.prod(map(int, axes)) > MAX_OBJECTIVES:
        raise ValueError(f"{name} may have 8 axes and {MAX_OBJECTIVES} numbers, not {shape!r}")
    return tuple(map(int, axes)) or None


def checked_seed(env: int, seed: Any) -> int | None:
    if seed is None:
        return None
    if not hasattr(seed, "__index__") or seed < 0:
        raise ValueError(f"env {env}: a seed must be None or an integer from 0 up, not {seed!r}")
    return int(seed)


def derived_seed(seed: int, number: int) -> int:
    """Derives a new seed from `seed`, a different one for each `number`.

    Number 0 gives the seed of a row's second env under `reset_ahead`. Higher numbers give the seeds
    for restarts.
    """
    sequence = np.random.SeedSequence(int(seed), spawn_key=[number])
    return int(sequence.generate_state(1)[0] >> 1)  # some simulators want an int32
