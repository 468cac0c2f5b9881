"""What the caller can have a worker do with an env, besides stepping and resetting it.

The caller sends a Build, an Attach or a Plan, and the worker calls it with the env's HostedEnv.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import gymnasium

from shmvec.native.slots import SlotRing
from shmvec.native.spans import Span
from shmvec.native.worker_loop import Autoreset
from shmvec.spaces.layout import BatchLayout
from shmvec.worker.batched import BatchedEnv, Batching
from shmvec.worker.hosted_env import HostedEnv, Recipe
from shmvec.worker.pickling import dumps_description, dumps_reply

# From this size on, observations are written past the CPU's caches. Batches take turns in two
# slots, so a batch this large has left the cache anyway before its slot is reused.
STREAMED_BATCH_BYTES = 8 << 20


class Description(NamedTuple):
    """What a worker tells the caller about an env that it has built."""

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    metadata: dict[str, Any]
    render_mode: str | None
    batching: Batching | None  # None for a single env


@dataclass
class Build:
    """Builds the env, replacing any that is there. The result is its pickled Description."""

    recipe: Recipe

    def __call__(self, hosted: HostedEnv) -> bytes:
        hosted.discard(self.recipe)
        env = hosted.built()
        batching = env.batching if isinstance(env, BatchedEnv) else None
        description = Description(
            env.observation_space, env.action_space, env.metadata or {}, env.render_mode, batching
        )
        # The description is pickled twice, so the caller receives it as bytes. The caller then
        # unpickles equal descriptions only once.
        return dumps_reply(dumps_description(description))


@dataclass
class Attach:
    """Readies the env's whole worker for steps, once the caller has seen the spaces."""

    layout: BatchLayout
    stride: int
    slots: int
    autoreset: Autoreset
    eager: bool  # whether each reply is handed back at once, without waiting for the others
    reward_shape: tuple[int, ...] | None
    has_spares: bool
    sizes: list[int] | None  # of all envs, if they are batched
    trays: int  # their bytes in all, which follow the slots; 0 if there are none

    def __call__(self, hosted: HostedEnv) -> bytes:
        slots, output = hosted.host.slots, hosted.host.output
        ring = SlotRing(slots.map(self.stride * self.slots), self.stride)
        if self.trays:
            hosted.host.block.open_trays(slots.map(self.trays, self.stride * self.slots))
        stream, rest = self.layout.nbytes >= STREAMED_BATCH_BYTES, (self.eager, self.reward_shape)
        output.open(
            self.layout, stream, ring, self.autoreset, *rest, self.has_spares, self._spans()
        )
        return dumps_reply(None)

    def _spans(self) -> dict[int, Span] | None:
        if self.sizes is None:
            return None
        modes = self.autoreset == Autoreset.NEXT_STEP, self.autoreset == Autoreset.SAME_STEP
        places = zip(accumulate(self.sizes, initial=0), self.sizes, strict=False)
        return {env: Span(*place, self.reward_shape, *modes) for env, place in enumerate(places)}


@dataclass
class Plan:
    """Goes with a command, and prepares the env before that command runs.

    Each command of a restarted env has a plan, until the env has been reset. So does a reset that
    has a seed waiting, and a step that a spare is to finish.
    """

    seed: int | None  # the seed for a reset that is given none
    recipe: Recipe | None = None  # None keeps the env that is there
    attach: Attach | None = None  # sent with a recipe, in case the worker's process is new
    observation: Any = None  # the env's last good observation, which REPEAT gives
    step: tuple[Any, ...] | None = None  # the result to give in place of stepping the env
    lost: bool = False  # `step` ends an episode which a failure has cut short
    is_stand_in: bool = False  # `step` is made up now. Otherwise an env has already given it

    def __call__(self, hosted: HostedEnv) -> None:
        if self.recipe and self.attach:
            if not hosted.host.output.is_open:
                self.attach(hosted)
            hosted.discard(self.recipe)
            # Without autoreset, the next reset may come much later or never. So the env is built
            # only when it is next needed.
            if self.attach.autoreset != Autoreset.DISABLED:
                hosted.built()
        hosted.next_seed = self.seed
        if self.is_stand_in:
            hosted.observation = self.observation
