"""`check`, which tells whether an env is fit to vectorise."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

from shmvec.diagnostics.runs import Difference, RandomRun, numbered, quiet_logger
from shmvec.engine import running_as
from shmvec.errors import (
    EnvTimeoutError,
    TransportError,
    UsageError,
    WorkerDiedError,
    raised_by_env,
)
from shmvec.fronts.vector import ShmVectorEnv
from shmvec.native.leaf import Leaf
from shmvec.native.message import needs_pickle
from shmvec.spaces.tree import ARRAY_SPACES, SpaceTree

_ENVS = 2
_SECONDS_PER_RUN = 1.5
# One hash seed is not enough to show that an env depends on hash order. A set of two items keeps
# its order under n other hash seeds with a chance of 1 in 2**n.
_FEWEST_HASH_SEEDS, _MOST_HASH_SEEDS, _SECONDS_FOR_HASH_SEEDS = 4, 12, 4
_OTHER_SEED = 1000

# What the user is told when a run differs from the first. Most of these texts continue a sentence
# such as "reward differs at step 3".
_UNSEEDED = (
    "from a second run with the same seeds. The env has unseeded randomness: draw from "
    "self.np_random, after super().reset(seed=seed). For the frames of MuJoCo's free camera, "
    'give default_camera_config a "lookat"'
)
_IGNORES_SEED = (
    "when a used env is reset with the same seeds, and other seeds change nothing. The env ignores "
    "its seed, so evaluate() refuses it: have reset() start anew, and choose from the seed"
)
_REMEMBERS = (
    "when a used env is reset with the same seeds. An episode depends on more than its seed, as "
    "under EpisodicLifeEnv or a normaliser that still learns. That will do for training, but "
    "evaluate() refuses it unless check_seeds=False"
)
_ALONE = "The env needs a process of its own, as it has by default: leave num_workers at None"
_HASHED = (
    "in a new interpreter with PYTHONHASHSEED={}. The env depends on hash order, or on a draw at "
    "import: sort a set before you loop over it or choose from it, and do not use hash()"
)
_CORRECTED = "from SyncVectorEnv's. See the corrections in docs/reference/differences.md"

# By the subject of a finding: whether the finding is a fault, and its message.
Findings = dict[str, tuple[bool, str]]


@dataclass
class Checked:
    """What `check` has found. `space` is the observation space, if an env could be built."""

    findings: Findings = field(default_factory=dict)
    space: gymnasium.Space | None = None


def check(make: Callable[[], gymnasium.Env], steps: int | None, timeout: float) -> Checked:
    """Runs two envs of `make` with random actions, and repeats that run under other conditions.

    `steps` is as in RandomRun, and `timeout` is for a step or reset. An env's error is a finding.
    """
    checked = Checked()
    try:
        _examine(make, steps, timeout, checked)
    except UsageError:
        raise
    except Exception as error:
        if not raised_by_env(error):
            _check_host()
        where = f"\n{error.__cause__}" if raised_by_env(error) else ""
        message = f"{type(error).__name__}: {str(error).rstrip()}{where}".rstrip()
        checked.findings["error"] = True, f"{message}\n{_advice(error)}".rstrip()
    return checked


def _advice(error: Exception) -> str:
    if isinstance(error, EnvTimeoutError):
        return "Find what it waits for, or raise --timeout."
    if isinstance(error, WorkerDiedError):
        return "The env ended its process; num_workers=0 runs it under a debugger."
    if isinstance(error, TransportError):
        return "Leave that value out, or return a plain one."
    if raised_by_env(error):
        return "Fix the env, or the arguments that it gets."
    if isinstance(error, OSError | MemoryError):  # the message itself names the limit
        return ""
    return "Make the env return what its spaces declare, or correct the spaces."


def _check_host() -> None:
    """Raises UsageError if even CartPole cannot start here. The user's env is then not to blame."""
    try:
        for context in (None, "spawn"):
            ShmVectorEnv([partial(gymnasium.make, "CartPole-v1")] * _ENVS, context=context).close()
    except (OSError, WorkerDiedError) as error:
        raise UsageError(f"no env can be checked on this host: {error}") from None


def _examine(make: Callable[[], Any], steps: int | None, timeout: float, checked: Checked) -> None:
    def vector(make: Callable[[], Any], seed: int, **more: Any) -> Any:
        np.random.seed(seed)  # so that each run's workers get other global generators
        timeouts: Any = dict.fromkeys(("step_timeout", "reset_timeout", "close_timeout"), timeout)
        return contextlib.closing(ShmVectorEnv([make] * _ENVS, **timeouts, **more))

    def first_difference(differences: Iterable[Difference], cause: str) -> Difference | None:
        """Returns the first difference outside the infos.

        A difference in an info only adds a note to the findings.
        """
        for found in differences:
            if not found.in_info:
                return found
            findings.setdefault(f"differs {found.path}", (False, f"{found} {cause}."))
        return None

    def is_faulty(rival: Any, cause: str) -> bool:
        with rival as envs:
            if found := first_difference(first.repeat(envs), cause):
                findings["differs"] = True, f"{found} {cause}."
        return found is not None

    began, findings = time.monotonic(), checked.findings
    with vector(partial(_Probe, make), 0) as envs:
        patience = timeout + 3 * (time.monotonic() - began)
        checked.space = envs.single_observation_space
        first = RandomRun(envs, _SECONDS_PER_RUN, steps)
        remembered = next((found for found in first.repeat(envs) if not found.in_info), None)
        for each in envs.get_attr("findings"):
            findings |= each
    findings |= _unseen(len(first.actions), first.ends)
    if is_faulty(vector(make, 1), _UNSEEDED):
        return

    if remembered:
        with vector(make, 1) as envs:
            ignored = all(found.in_info for found in first.repeat(envs, _OTHER_SEED))
        findings["remembers"] = ignored, f"{remembered} {_IGNORES_SEED if ignored else _REMEMBERS}."

    shared = "when the envs share a process"
    if isinstance(changes := first.repeat_in_one_process([make] * _ENVS, patience), str):
        findings["alone"] = False, f"{_ALONE}. This happens {shared}: {changes}"
    elif found := first_difference(changes, shared):
        findings["alone"] = False, f"{found} {shared}. {_ALONE}."

    workers = None if "alone" in findings else 1
    deadline = time.monotonic() + _SECONDS_FOR_HASH_SEEDS
    for hash_seed in range(1, _MOST_HASH_SEEDS + 1):
        if hash_seed <= _FEWEST_HASH_SEEDS or time.monotonic() < deadline:
            with quiet_logger(), mock.patch.dict(os.environ, PYTHONHASHSEED=str(hash_seed)):
                fresh = vector(make, 3, num_workers=workers, context="spawn")
            if is_faulty(fresh, _HASHED.format(hash_seed)):
                return
    if "alone" not in findings:
        plain = SyncVectorEnv(numbered([make] * _ENVS))
        for index, env in enumerate(plain.envs):
            vars(env).update(reset=running_as(index)(env.reset), step=running_as(index)(env.step))
        is_faulty(contextlib.closing(plain), _CORRECTED)


def _unseen(steps: int, ends: Counter[str]) -> Findings:
    seen = f"in {steps} steps of {_ENVS} envs with random actions"
    if not ends.total():
        unchecked = "so an episode's end and the reset after it are not checked. Raise --steps."
        return {"no end": (False, f"no episode ended {seen}, {unchecked}")}
    return {
        way: (
            False,
            f"{ends.total()} episodes ended {seen}, but none was {way}: that is not checked.",
        )
        for way, count in ends.items()
        if not count
    }


class _Probe(gymnasium.Wrapper):
    """Checks the env's results in the worker, before shmvec converts them.

    It finds observations that are outside their space, and infos that need pickling.
    """

    def __init__(self, make: Callable[[], gymnasium.Env]) -> None:
        super().__init__(make())
        self.findings: Findings = {}

    def reset(self, **keywords: Any) -> Any:
        return self._inspected(self.env.reset(**keywords))

    def step(self, action: Any) -> Any:
        return self._inspected(self.env.step(action))

    def _inspected(self, result: Any) -> Any:
        # A malformed result is passed on, so that the transport raises its own error for it.
        with contextlib.suppress(Exception):
            for path, message in _outside(self.observation_space, result[0]):
                self.findings.setdefault(path, (True, message))
            for path, kind in _pickled(result[-1], "info"):
                advice = "Numbers, arrays and strings are faster"
                self.findings.setdefault(
                    path, (False, f"{path} needs pickling ({kind}). {advice}.")
                )
        return result


def _outside(whole: Any, observation: Any) -> Iterator[tuple[str, str]]:
    tree = SpaceTree(whole, "observation")
    for leaf, value in zip(tree.leaves, tree.flatten(observation), strict=True):
        space, path = leaf.space, leaf.path
        if isinstance(space, ARRAY_SPACES):
            value = Leaf(path, space.dtype, tuple(space.shape or ())).conform(value)
        if not space.contains(value):
            is_array = isinstance(value, np.ndarray)
            shown = np.array2string(value, threshold=8) if is_array else repr(value)
            if isinstance(space, gymnasium.spaces.Box):
                place = tuple(np.argwhere(~((space.low <= value) & (value <= space.high)))[0])
                bounds = f"from {space.low[place]} to {space.high[place]}"
                shown = f"{[*map(int, place)]} is {value[place]}, not {bounds}"
            yield path, f"{path} is outside its space: {shown}. Widen the space, or clip the value."


def _pickled(info: dict[Any, Any], path: str) -> Iterator[tuple[str, str]]:
    for key, value in info.items():
        if isinstance(value, dict):
            yield from _pickled(value, f"{path}[{key!r}]")
        elif needs_pickle(value):
            yield f"{path}[{key!r}]", type(value).__name__
