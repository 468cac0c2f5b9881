"""What the subcommands share: finding the env that the user named, and the terminal."""

import argparse
import functools
import importlib
import importlib.util
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import IO, Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, _find_spec
from rich.console import Console

from shmvec.cli.keywords import keywords
from shmvec.compat.foreign import ForeignEnvError, single_agent
from shmvec.engine import NumWorkers, Rows
from shmvec.errors import RemoteTraceback, ShmvecError, UsageError, one_line, raised_by_env
from shmvec.fronts.conventions import Policy, with_rows
from shmvec.fronts.registration import check_single
from shmvec.fronts.sharing import default_workers

# By the prefix of an env's id, the package to import. Each registers its ids only when imported.
_PACKAGES = {"ale/": "ale_py", "minigrid-": "minigrid", "babyai-": "minigrid"}
_IMPORT_HINT = " If a package registers the id, write package:id."


def blaming_user_code(what: str, error: Exception) -> UsageError:
    """A UsageError that shows the traceback of `error`, from the user's first frame on."""
    frames = traceback.format_exception(type(error), error, _first_foreign(error.__traceback__))
    return UsageError(f"{what}:\n{''.join(frames).rstrip()}")


def _first_foreign(entry: Any) -> Any:
    while entry and entry.tb_frame.f_globals.get("__name__", "").startswith(
        ("shmvec.", "importlib")
    ):
        entry = entry.tb_next
    return entry


@dataclass
class Target:
    """The env that the user has named on the command line."""

    make: Callable[[], gymnasium.Env]
    env_id: str | None  # as `gymnasium.make` takes it; None for a factory
    name: str
    kwargs: dict[str, Any]  # the keyword arguments that `make` passes to the env or factory
    num_workers: NumWorkers = None  # the default `num_workers` for this env
    spec: EnvSpec | None = None  # with `kwargs` in it; None for a factory


def add_env_arguments(parser: argparse.ArgumentParser, nargs: Any = None) -> None:
    parser.add_argument(
        "env", metavar="ENV_ID", nargs=nargs, help="an id, package:id or module:factory"
    )
    parser.add_argument(
        "--env-kwargs",
        type=keywords,
        action="append",
        default=[],
        metavar="KWARGS",
        help="for the env or factory: a JSON object, or name=value,name=value",
    )


def find_env(name: str, kwargs: Iterable[dict[str, Any]], may_be_batched: bool = False) -> Target:
    """Looks up an id, a package:id or a module:factory.

    `kwargs` has a dict for each --env-kwargs. Where a key is in several, the last one wins. An id
    that has only a vector entry point is refused, unless it `may_be_batched`.
    """
    merged = {key: value for each in kwargs for key, value in each.items()}
    module, _, rest = name.rpartition(":")
    if module and callable(factory := _attribute(module, rest)):
        return Target(functools.partial(_make, name, factory, merged), None, name, merged)
    for prefix, package in _PACKAGES.items():
        if not module and rest.lower().startswith(prefix) and importlib.util.find_spec(package):
            module = package
    env_id = f"{module}:{rest}" if module else rest
    try:
        spec = _find_spec(env_id)
    except gymnasium.error.Error as error:
        hint = f" Nor has {module} a function {rest}." if ":" in name else _IMPORT_HINT
        raise UsageError(f"{error}{hint}") from None
    try:
        if not may_be_batched:
            check_single(spec)
    except gymnasium.error.Error as error:
        raise UsageError(str(error)) from None
    make = functools.partial(_make, spec.id, functools.partial(gymnasium.make, spec), merged)
    whole = replace(spec, kwargs=spec.kwargs | merged)
    return Target(make, env_id, spec.id, merged, default_workers(spec, merged), whole)


def _make(name: str, factory: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    """Builds the env. A mistake in the command, or a missing package, becomes a UsageError.

    A fault of the env itself is raised as it is.
    """
    try:
        return single_agent(factory(**kwargs))
    except (ImportError, ForeignEnvError, gymnasium.error.DependencyNotInstalled) as error:
        raise UsageError(f"cannot make {name}: {one_line(error)}") from None
    except TypeError as error:
        problem = str(error).partition(" was raised from the environment creator")[0]
        unknown = any(f"unexpected keyword argument {key!r}" in problem for key in kwargs)
        if unknown or _lacks_arguments(factory, kwargs):
            raise UsageError(f"cannot make {name}: {problem}. See --env-kwargs") from None
        raise


def _lacks_arguments(factory: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(factory).bind(**kwargs)
    except (TypeError, ValueError) as error:  # ValueError means that there is no signature
        return isinstance(error, TypeError)
    return False


def find_callable(name: str) -> Callable[..., Any]:
    module, _, attribute = name.rpartition(":")
    if not module or not callable(found := _attribute(module, attribute)):
        raise UsageError(f"{name} is not a module:callable")
    return found


def find_policy(name: str) -> Policy:
    return functools.partial(_call_policy, with_rows(find_callable(name)))


def _call_policy(policy: Policy, observations: Any, rows: Rows) -> Any:
    try:
        return policy(observations, rows)
    except Exception as error:
        raise blaming_user_code("the policy raised an exception", error) from None


def explained(error: Exception, doing: str) -> Exception:
    """The exception to raise for `error`: a UsageError, or `error` itself for a bug in shmvec."""
    if isinstance(error, UsageError):
        return error
    if raised_by_env(error):
        cause = env_traceback(error)
    elif isinstance(error, ImportError | OSError | TypeError | ValueError | ShmvecError):
        cause = str(error)
    else:
        return error
    return UsageError(f"cannot {doing}: {cause}")


def _attribute(module: str, name: str) -> Any:
    if os.getcwd() not in sys.path:  # as under `python -m shmvec`
        sys.path.insert(0, os.getcwd())
    try:
        found: Any = importlib.import_module(module)
    except (ImportError, TypeError) as error:
        raise UsageError(f"cannot import {module}: {error}") from None
    except Exception as error:
        raise blaming_user_code(f"importing {module} raised an exception", error) from None
    return functools.reduce(lambda item, part: getattr(item, part, None), name.split("."), found)


def positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    return number


def seed(text: str) -> int:
    if (value := int(text)) < 0:
        raise argparse.ArgumentTypeError(f"a seed is an integer from 0 up, not {text}")
    return value


def num_workers(text: str) -> NumWorkers:
    words: dict[str, NumWorkers] = {"auto": "auto", "none": None}
    if text.lower() not in words and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not auto, none or an integer from 0 up")
    return int(text) if text.isdecimal() else words[text.lower()]


def env_traceback(error: BaseException) -> str:
    """The traceback of an exception that an env has raised, in a worker or in this process."""
    if not isinstance(error.__cause__, RemoteTraceback):
        return "".join(traceback.format_exception(error)).rstrip()
    advice = [note for note in getattr(error, "__notes__", []) if "num_workers" in note]
    return "\n".join([str(error.__cause__).rstrip(), *advice])


def console(file: IO[str]) -> Console:
    """A console that prints the user's names as they are, without reading markup into them."""
    return Console(file=file, markup=False, emoji=False, highlight=False)
