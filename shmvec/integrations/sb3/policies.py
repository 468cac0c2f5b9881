"""Finds out whether a policy's results for one env can depend on the envs' timing."""

import gc
import pickle
import random
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import torch

from shmvec.integrations.sb3.actor import PolicyActor, copy_rows
from shmvec.spaces.tree import map_leaves

_STANDARD = ("torch.nn.", "stable_baselines3.")  # the modules of layers that need no check


def users_code(policy: torch.nn.Module) -> frozenset[Hashable]:
    """Returns the policy's classes, hooks and replaced methods that are not standard."""
    found: list[Any] = []
    for module in policy.modules():
        cls = type(module)
        found += [] if cls.__module__.startswith(_STANDARD) else [cls]
        found += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        found += [each for name, each in vars(module).items() if callable(getattr(cls, name, 0))]
    return frozenset(
        each if isinstance(each, type) else getattr(each, "__code__", type(each)) for each in found
    )


@torch.no_grad()
def treats_rows_alone(model: Any, other: Any) -> bool:
    """Whether an env's results follow from its observation and our random numbers alone.

    This shows the policy its last observations, and then the same with half of the rows taken from
    `other`, which is an earlier batch. All generators are left as they were.
    """
    generators, kept = _generators(model.policy), slice(0, None, 2)
    untouched, actor = [get() for get, _ in generators], PolicyActor(model, 1)
    before = [_as_bytes(get()) for get, _ in generators]
    first = map_leaves(np.array, actor.run(actor.inputs, kept))
    copy_rows(actor.inputs, kept, actor.first, kept)  # the policy may have changed its input
    copy_rows(actor.inputs, slice(1, None, 2), other, slice(1, None, 2))
    second = actor.run(actor.inputs, kept)
    has_drawn = [_as_bytes(get()) for get, _ in generators] != before
    for (_, restore), state in zip(generators, untouched, strict=True):
        restore(state)
    return not has_drawn and all(np.array_equal(first[k], second[k]) for k in first)


def _generators(policy: torch.nn.Module) -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """Returns the getter and the setter for the state of each generator in this process.

    A policy that explores in one step of twenty gives no other sign of it in two calls.
    """
    # The garbage collector does not know torch's generators.
    own = [each for module in policy.modules() for each in vars(module).values()]
    found: list[Any] = []
    candidates: list[Any] = [torch.default_generator, *torch.cuda.default_generators, *own]
    for each in candidates + gc.get_objects():
        if (kind := type(each)) is random.Random:
            found.append((each.getstate, each.setstate))
        elif kind is torch.Generator:
            found.append((each.get_state, each.set_state))
        elif kind is np.random.RandomState:
            found.append((partial(each.get_state, legacy=False), each.set_state))
        elif kind is np.random.Generator:
            bits = each.bit_generator
            found.append((partial(getattr, bits, "state"), partial(setattr, bits, "state")))
    return found


def _as_bytes(state: Any) -> bytes:
    return state.numpy().tobytes() if torch.is_tensor(state) else pickle.dumps(state)
