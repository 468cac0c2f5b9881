"""Foresees whether a callback will touch the training envs on a step.

Callbacks hear of a rollout's steps when the envs have taken them all, which is too late to ask an
env about one step, or to change it there. Watching cannot settle this alone, because a curriculum
may first act after a million steps. So this module reads the names in the code that a step can
reach. If it errs, it errs towards Stable-Baselines3's own loop, which is always right.
"""

import dis
import functools
import inspect
import itertools
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

# A step leads to these attributes of a callback, in Stable-Baselines3's own classes.
_ENTRIES = "on_step _on_step _on_event update_locals update_child_locals __call__"
_CHILDREN = "callback callbacks callback_on_new_best"
# Code touches the envs only if it has a way to them, and also one of the verbs.
_WAYS = {"training_env", "get_env", "get_vec_normalize_env", "env"}
_SURE_VERBS = {"env_method", "get_attr", "set_attr", "has_attr", "get_images", "set_options"}
_VERBS = _SURE_VERBS | {
    "evaluate_policy",
    "apply",
    "render",
    "reset",
    "seed",
    "step",
    # Assigning to these changes what a VecNormalize shows the policy.
    *(f"{name} =" for name in ("training", "norm_obs", "clip_obs", "obs_rms")),
}
_LAST_DISTRIBUTION = "action_dist"  # the policy's, which only the original loop leaves at each step

_ITEMS_READ = 64  # of a list or dict, which may be a callback's whole history
_TRUSTED = {"shmvec", "stable_baselines3", *sys.stdlib_module_names}
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")


class Reach:
    """What the code of one callback can reach on a step.

    Attributes:
        code: The functions that are not Stable-Baselines3's own.
        children: The callbacks that it may call. Each is judged by itself.
        verb: A name with which the callback may touch the envs, or None.
    """

    def __init__(self, callback: BaseCallback, envs: VecEnv) -> None:
        self.code: set[CodeType] = set()
        self.children: list[BaseCallback] = []
        self._callback, self._envs, self._has_envs = callback, envs.unwrapped, False
        self._names = {*_ENTRIES.split(), *_CHILDREN.split()}
        self._packages = {_package_of(cls) for cls in type(callback).__mro__}
        if isinstance(callback, EvalCallback) and callback.eval_env.unwrapped is self._envs:
            self._names |= {"eval_env", "evaluate_policy"}
        known = 0
        while known < len(self._names):  # a new name may lead on from an object that was visited
            known, seen, todo = len(self._names), {}, [callback]
            self.children.clear()
            while todo:
                if id(value := todo.pop()) not in seen:
                    seen[id(value)] = value
                    todo += self._visit(value)
        has_way = self._has_envs or self._names & _WAYS
        verbs = self._names & _SURE_VERBS or self._names & _VERBS
        self.verb = min(verbs, default=None) if has_way else None
        self.verb = _LAST_DISTRIBUTION if _LAST_DISTRIBUTION in self._names else self.verb

    def _visit(self, value: Any) -> Iterator[Any]:
        """Notes what `value` tells, and yields the values that it leads to."""
        kind = type(value)  # `isinstance` would run a proxy's code
        if issubclass(kind, VecEnv):
            self._has_envs |= value.unwrapped is self._envs
        elif issubclass(kind, BaseCallback) and value is not self._callback:
            self.children.append(value)
        elif kind is FunctionType:
            yield from self._read(value)
        elif kind is MethodType:
            self._names.add(value.__name__)
            yield from (value.__func__, value.__self__)
        elif kind is functools.partial:
            yield from (value.func, value.args, value.keywords)
        elif kind in (property, staticmethod, classmethod):
            yield value.fget if kind is property else value.__func__
        elif issubclass(kind, dict | list | tuple | deque):
            yield from itertools.islice(
                value.values() if issubclass(kind, dict) else value, _ITEMS_READ
            )
        elif kind is not ModuleType or self._is_users(value.__name__):
            yield from self._attributes(value)

    def _attributes(self, value: Any) -> Iterator[Any]:
        classes = (value if inspect.isclass(value) else type(value)).__mro__
        owners: list[Any] = [vars(cls) for cls in classes if self._is_users(cls.__module__)]
        if not issubclass(type(value), BaseAlgorithm):  # its envs are among the _WAYS
            owners.append(getattr(value, "__dict__", {}))
        for owner in owners:
            yield from [owner[name] for name in self._names & owner.keys()]

    def _read(self, function: FunctionType) -> Iterator[Any]:
        yield vars(function).get("__wrapped__")
        if not self._is_users(function.__globals__.get("__name__", "")):
            self._names.add(function.__name__)
            return
        for code in _nested(function.__code__):
            self.code.add(code)
            # A string such as "step" is more often a key of the logger than a method's name.
            texts = {each for each in code.co_consts if type(each) is str}
            stores = [each for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"]
            self._names |= {*code.co_names, *texts & (_WAYS | _SURE_VERBS)}
            self._names |= {f"{each.argval} =" for each in stores}
            yield from [function.__globals__.get(name) for name in code.co_names]
        closure = inspect.getclosurevars(function).nonlocals
        yield from (*closure.values(), function.__defaults__, function.__kwdefaults__)

    def _is_users(self, module: str) -> bool:
        """Whether to read a module's code. An installed library is read if the callback is its."""
        if (package := module.partition(".")[0]) in _TRUSTED:
            return False
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        return package in self._packages or not file.startswith(_INSTALLED)


def foresee(callback: BaseCallback, envs: VecEnv) -> tuple[frozenset[CodeType], str | None]:
    """Returns the users' code that a step runs, and None or why that may touch the envs."""
    code: set[CodeType] = set()
    found = [callback]
    for each in found:
        reach = Reach(each, envs)
        if reach.verb:
            name = getattr(getattr(each, "callback", None), "__name__", type(each).__name__)
            return frozenset(), f"the callback {name} may touch the envs on a step ({reach.verb})"
        code |= reach.code
        found += [child for child in reach.children if all(child is not old for old in found)]
    return frozenset(code), None


def _nested(code: CodeType) -> list[CodeType]:
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [code, *itertools.chain.from_iterable(map(_nested, inner))]


def _package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]
