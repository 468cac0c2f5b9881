"""`Trial`, and the checks of the tasks, trials and seeds that a user gives."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

MAX_TRIALS = 1_000_000

Name = str | int


class Trial(NamedTuple):
    """One episode for `evaluate_suite`, written as `Trial(task, seed, options=None)`.

    `task` is a key of the tasks, and `seed` an integer from 0 up. The episode starts with
    `reset(seed=seed, options=options)`.
    """

    task: Name
    seed: int
    options: Mapping[str, Any] | None = None


def checked_tasks(tasks: Any) -> dict[Name, Any]:
    if not isinstance(tasks, Mapping):
        raise TypeError(f"tasks must be a dict from names to functions that make envs: {tasks!r}")
    for name, env_fn in tasks.items():
        if not isinstance(name, str | int | np.integer):
            raise TypeError(f"a task's name must be a string or an integer, not {name!r}")
        if not callable(env_fn):
            raise TypeError(f"tasks[{name!r}] must be a function that makes an env, not {env_fn!r}")
    return {
        name.item() if isinstance(name, np.generic) else name: env_fn
        for name, env_fn in tasks.items()
    }


def checked_trials(trials: Any, tasks: Mapping[Name, Any]) -> list[Trial]:
    """Returns the trials as a list of `Trial`. The user may also give plain tuples."""
    names, checked = {name: name for name in tasks}, []
    for place, trial in enumerate(_listed(trials, "trials", "[shmvec.Trial(task, seed), ...]")):
        if not (isinstance(trial, tuple | list) and len(trial) in (2, 3)):
            raise TypeError(f"trials[{place}] must be a shmvec.Trial(task, seed), not {trial!r}")
        task, seed, options = Trial(*trial)
        if not isinstance(task, str | int | np.integer) or task not in names:
            known = ", ".join(map(repr, itertools.islice(names, 20))) + ", ..." * (len(names) > 20)
            raise ValueError(f"trials[{place}] has the task {task!r}, but the tasks are {known}")
        if not (options is None or isinstance(options, Mapping)):
            raise TypeError(f"trials[{place}].options must be a dict or None, not {options!r}")
        checked.append(Trial(names[task], _seed(seed, f"trials[{place}].seed"), options))
    return checked


def trials_of_seeds(seeds: Any, task: Name) -> list[Trial]:
    listed = _listed(seeds, "seeds", "range(10)")
    return [Trial(task, _seed(seed, f"seeds[{place}]")) for place, seed in enumerate(listed)]


def _listed(values: Iterable[Any], name: str, example: str) -> list[Any]:
    if isinstance(values, str | Trial) or not np.iterable(values):
        raise TypeError(f"{name} must be one for each episode, as in {example}, not {values!r}")
    listed = list(itertools.islice(values, MAX_TRIALS + 1))
    if len(listed) > MAX_TRIALS:
        raise ValueError(f"there may be at most {MAX_TRIALS} {name}")
    return listed


def _seed(seed: Any, name: str) -> int:
    if not hasattr(seed, "__index__") or seed < 0:
        raise ValueError(f"{name} must be an integer from 0 up, not {seed!r}")
    return int(seed)
