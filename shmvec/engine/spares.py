"""The option `reset_ahead`: which factories make the rows' second envs.

The env table does the rest: see `swap` in csrc/channel/env_table.pyx.
"""

import dataclasses
import functools
import inspect
from pathlib import PurePath
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec.worker.calls import Description
from shmvec.worker.hosted_env import EnvFn

_MOST_LEVELS = 8
_PLAIN = str, bytes, int, float, np.generic, PurePath, set, frozenset


def spare_factories(env_fns: list[EnvFn], option: Any) -> list[EnvFn]:
    """Returns the factory of each row's second env, or none. `option` is the user's `reset_ahead`.

    True only stands for the rows' own factories if they are all alike. One that differs by row may
    hold a seed, an address or a file's name, which a second env must not share.
    """
    if not isinstance(option, bool | np.bool_ | int | None):
        spares = list(option) if np.iterable(option) else []
        if len(spares) != len(env_fns) or not all(map(callable, spares)):
            raise ValueError(
                f"reset_ahead must be True, False or a list of {len(env_fns)} functions that make "
                f"envs, one for each row, not {option!r}"
            )
        return spares
    if option and not (len(env_fns) > 1 and all(_are_alike(env_fns[0], fn) for fn in env_fns)):
        cause = "these factories differ" if len(env_fns) > 1 else "there is only one to judge by"
        raise ValueError(
            f"reset_ahead=True calls each factory twice, and {cause}. A seed, an address or a "
            "file's name in a factory would then serve two envs. Give each row's second env a "
            "factory of its own, as in reset_ahead=[make(n + i) for i in range(n)]. If yours may "
            "run twice, pass reset_ahead=env_fns"
        )
    return env_fns if option else []


def check_spares(descriptions: list[Description], rows: int, autoreset: AutoresetMode) -> None:
    """Raises ValueError unless each env from number `rows` on can take over its row."""
    if len(descriptions) > rows and autoreset == AutoresetMode.DISABLED:
        raise ValueError("reset_ahead swaps envs at an autoreset, and that is disabled")
    if len(descriptions) > rows and any(each.batching for each in descriptions):
        raise ValueError("reset_ahead swaps single envs, and a batched env resets its own rows")
    for row, (first, second) in enumerate(zip(descriptions, descriptions[rows:], strict=False)):
        if first is not second and first[:2] != second[:2]:
            raise ValueError(f"reset_ahead: row {row} has the spaces {first[:2]} and {second[:2]}")


def _are_alike(first: Any, second: Any, level: int = 0) -> bool:
    """Whether two factories are the same code with equal data. In doubt they are not."""
    if first is second:
        return True
    if type(first) is not type(second) or level > _MOST_LEVELS:
        return False
    if isinstance(first, np.ndarray):
        return first.dtype == second.dtype and np.array_equal(first, second)
    if (parts := _parts(first)) is None:
        return isinstance(first, _PLAIN) and bool(first == second)
    others = _parts(second) or []
    pairs = zip(parts, others, strict=False)
    return len(parts) == len(others) and all(_are_alike(*pair, level + 1) for pair in pairs)


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, id(value.__self__)]
    if inspect.isfunction(value):
        captured = inspect.getclosurevars(value).nonlocals
        return [id(value.__code__), value.__defaults__, value.__kwdefaults__, captured]
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, "__dict__", object())]
    if type(value) is dict:
        return [*value, *value.values()]
    return list(value) if type(value) in (list, tuple) else None


def may_run_twice(env_fns: list[Any], env_kwargs: dict[str, Any]) -> bool:
    """For the factories of a `make_vec`, which all pass the same `env_kwargs` to their env.

    If those hold a seed, several rows repeat each other anyway. A single row would not.
    """
    return len(env_fns) > 1 or not any("seed" in name for name in env_kwargs)
