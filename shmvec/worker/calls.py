"""What the caller can have a worker do with a HostedEnv, besides stepping and resetting it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium

from shmvec.native.slots import SlotRing
from shmvec.native.worker_loop import Autoreset
from shmvec.spaces.layout import BatchLayout
from shmvec.worker.hosted_env import HostedEnv, Recipe
from shmvec.worker.pickling import dumps_description, dumps_reply

# Batches take turns in two slots, so one this large has left the cache before its slot is reused.
STREAMED_BATCH_BYTES = 8 << 20


class Description(NamedTuple):
    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    metadata: dict[str, Any]
    render_mode: str | None


@dataclass
class Build:
    """Builds the env, in place of any that is there. The result is its pickled Description."""

    recipe: Recipe

    def __call__(self, hosted: HostedEnv) -> bytes:
        hosted.discard(self.recipe)
        env = hosted.built()
        description = Description(
            env.observation_space, env.action_space, env.metadata or {}, env.render_mode
        )
        # Twice, so that the caller can unpickle those that are equal only once.
        return dumps_reply(dumps_description(description))


@dataclass
class Attach:
    """Readies the env's whole worker for steps, once the caller has seen the spaces."""

    layout: BatchLayout
    stride: int
    slots: int
    autoreset: Autoreset
    eager: bool  # replies are handed back one by one
    reward_shape: tuple[int, ...] | None
    failure_key: str | None

    def __call__(self, hosted: HostedEnv) -> bytes:
        slots, output = hosted.host.slots, hosted.host.output
        ring = SlotRing(slots.map(self.stride * self.slots), self.stride)
        stream, rest = (
            self.layout.nbytes >= STREAMED_BATCH_BYTES,
            (self.reward_shape, self.failure_key),
        )
        output.open(self.layout, stream, ring, self.autoreset, self.eager, *rest)
        return dumps_reply(None)


@dataclass
class Plan:
    """Goes with a command, and runs before it. A restarted env gets one until it has been reset."""

    seed: int | None  # for a reset that brings none of its own
    recipe: Recipe | None = None  # None keeps the env that is there
    attach: Attach | None = None  # with a recipe, in case the worker is new
    observation: Any = None  # the last good one, for REPEAT
    step: tuple[Any, ...] | None = None  # the result of a step, which the env is not asked for
    lost: bool = False  # that result only ends an episode which a failure has cut short

    def __call__(self, hosted: HostedEnv) -> None:
        if self.recipe and self.attach:
            if not hosted.host.output.is_open:
                self.attach(hosted)
            hosted.discard(self.recipe)
            # Without autoreset, the next reset may come much later or never. It builds the env.
            if self.attach.autoreset != Autoreset.DISABLED:
                hosted.built()
        if self.step is not None:
            hosted.observation = self.observation
