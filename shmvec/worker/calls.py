"""What the caller can have a worker do with a HostedEnv, besides stepping and resetting it."""

import os
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium

from shmvec.errors import TransportError
from shmvec.native.codec import Codec
from shmvec.native.slots import SlotRing
from shmvec.native.worker_loop import Autoreset
from shmvec.spaces.layout import BatchLayout
from shmvec.worker.generators import seed_globals
from shmvec.worker.hosted_env import HostedEnv, LostEpisode, Recipe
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
    """Builds the env for the first time. The result is its pickled Description."""

    recipe: Recipe

    def __call__(self, hosted: HostedEnv) -> bytes:
        hosted.discard(self.recipe)
        env = hosted.target = hosted.built()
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
    seeds_globals: bool  # a reset's seed is also that of the global generators
    caller: int  # its pid: that process's generators are the user's

    def __call__(self, hosted: HostedEnv) -> bytes:
        ring = SlotRing(hosted.slots.map(self.stride * self.slots), self.stride)
        codec = Codec(self.layout, stream=self.layout.nbytes >= STREAMED_BATCH_BYTES)
        hosted.output.open(codec, ring, self.autoreset, self.eager, self.reward_shape)
        if self.seeds_globals and os.getpid() != self.caller:
            hosted.output.on_seed = seed_globals
        return dumps_reply(None)


@dataclass
class Apply:
    """Runs `function(env, *arguments)`, which `pickled` holds. `name` is for errors."""

    name: str
    pickled: bytes

    def __call__(self, hosted: HostedEnv) -> bytes:
        env = hosted.built()
        function, arguments = pickle.loads(self.pickled)
        result = function(env, *arguments)
        try:
            return dumps_reply(result)
        except Exception as error:
            message = f"env {hosted.index}: {self.name} cannot be pickled: {error}"
            raise TransportError(message) from error


@dataclass
class RestartPlan:
    """Goes with an env's next command after a failure, and runs before it."""

    lost: LostEpisode
    recipe: Recipe | None  # None keeps the env that is there
    build_now: bool  # rather than at the reset that follows
    attach: Attach  # in case the worker is new

    def __call__(self, hosted: HostedEnv) -> None:
        if not hosted.output.is_open:
            self.attach(hosted)
        if self.recipe is not None:
            hosted.discard(self.recipe)
        hosted.lose_episode(self.lost)
        if self.build_now:
            hosted.built()
