"""What the subcommands share: finding the env that the user named, and the terminal."""

import argparse
import ast
import contextlib
import functools
import importlib
import importlib.util
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any

import gymnasium
from gymnasium.envs.registration import _find_spec
from rich.console import Console

from shmvec.engine import refuse_agents

# These register their ids only when they are imported.
_PACKAGES = {"ale/": "ale_py", "minigrid-": "minigrid", "babyai-": "minigrid"}


class UsageError(Exception):
    """Shown as one line, without a traceback."""


@dataclass
class Target:
    make: Callable[[], gymnasium.Env]
    env_id: str | None  # as `gymnasium.make` takes it; None for a factory
    name: str
    kwargs: dict[str, Any]  # those that `make` passes on


def add_env_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV_ID", help="a registered id, or module:factory")
    parser.add_argument(
        "--env-kwargs",
        type=keywords,
        action="append",
        default=[],
        metavar="KWARGS",
        help="for the env or factory: a JSON object, or name=value,name=value",
    )


def find_env(name: str, kwargs: Iterable[dict[str, Any]]) -> Target:
    """Of `kwargs`, the later win."""
    merged = {key: value for each in kwargs for key, value in each.items()}
    module, _, rest = name.rpartition(":")
    if module and callable(factory := _attribute(module, rest)):
        return Target(functools.partial(_make, factory, merged), None, name, merged)
    for prefix, package in _PACKAGES.items():
        if not module and rest.lower().startswith(prefix) and importlib.util.find_spec(package):
            module = package
    env_id = f"{module}:{rest}" if module else rest
    try:
        spec = _find_spec(env_id)
    except gymnasium.error.Error as error:
        hint = f" Nor has {module} a function {rest}." if ":" in name else ""
        raise UsageError(f"{error}{hint}") from None
    return Target(functools.partial(gymnasium.make, spec, **merged), env_id, spec.id, merged)


def _make(factory: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    return refuse_agents(factory(**kwargs))


def find_callable(name: str) -> Callable[..., Any]:
    module, _, attribute = name.rpartition(":")
    if not module or not callable(found := _attribute(module, attribute)):
        raise UsageError(f"{name} is not a module:callable")
    return found


def _attribute(module: str, name: str) -> Any:
    if os.getcwd() not in sys.path:  # as under `python -m shmvec`
        sys.path.insert(0, os.getcwd())
    try:
        found: Any = importlib.import_module(module)
    except (ImportError, TypeError) as error:
        raise UsageError(f"cannot import {module}: {error}") from None
    return functools.reduce(lambda item, part: getattr(item, part, None), name.split("."), found)


def positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    return number


def keywords(text: str) -> dict[str, Any]:
    """From a JSON object, a Python dict, or `name=value, ...`, where text needs no quotes."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text.lstrip().startswith("{"):
            return dict(**ast.literal_eval(text.strip()))
        call: Any = ast.parse(f"f({text})", mode="eval").body
        if isinstance(call, ast.Call) and not call.args and all(k.arg for k in call.keywords):
            return {str(each.arg): _value(each.value) for each in call.keywords}
    if plain := re.fullmatch(r"(\w+)=([^=,\[({'\"]*)", text):  # a path or a name such as 8x8
        return {plain[1]: plain[2]}
    raise argparse.ArgumentTypeError(f"{text} is neither a JSON object nor name=value")


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Name):
        words = {"true": True, "false": False, "null": None, "inf": math.inf}
        return words.get(node.id.lower(), node.id)
    return ast.literal_eval(node)


def console(file: IO[str]) -> Console:
    """Prints the user's names as they are, without reading markup into them."""
    return Console(file=file, markup=False, emoji=False, highlight=False)
