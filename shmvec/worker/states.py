"""The calls with which the caller takes an env's snapshot, restores one, or sets an env's state."""

import gc
import random
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmvec.errors import SnapshotError
from shmvec.native.control_block import Phase
from shmvec.worker.generators import seed_globals
from shmvec.worker.hosted_env import Apply, HostedEnv
from shmvec.worker.pickling import dumps_reply


@dataclass
class TakeSnapshot:
    """Forks the snapshot that has this `number` in the process table."""

    number: int

    def __call__(self, hosted: HostedEnv) -> bytes:
        if hosted.is_new:
            raise SnapshotError("it has been restarted, and has yet to start an episode")
        # A generator that is only made at its first use would differ between the copies.
        for source in hosted.forks.random_sources():
            if getattr(source, "_np_random", True) is None:
                source.np_random  # noqa: B018
        hosted.follower = hosted.forks
        hosted.forks.take_snapshot(self.number)
        return dumps_reply(None)


@dataclass
class Restored:
    """The first call of a snapshot's copy. With a `seed`, it seeds the copy's generators."""

    seed: int | None

    def __call__(self, hosted: HostedEnv) -> bytes:
        if not hosted.is_copy:
            raise SnapshotError("its copy of the snapshot has died, and it was built anew instead")
        if self.seed is not None:
            hosted.copy_results()
            seed_generators(hosted.forks.random_sources(), hosted.made, self.seed)
        return dumps_reply(None)


@dataclass
class SetState:
    """Runs the user's function, whose result becomes the env's last observation."""

    apply: Apply

    def __call__(self, hosted: HostedEnv) -> bytes:
        env = hosted.built()
        hosted.copy_results()
        hosted.enter(Phase.RESETTING)
        if hosted.is_new:  # after a restart, its wrappers would refuse a step
            env.reset(seed=hosted.next_seed)
            hosted.is_new = False
        if (observation := self.apply.run(env, hosted.made)) is None:
            raise ValueError(f"{self.apply.name} must return the env's new observation, not None")
        try:
            hosted.host.output.check(observation)
        except ValueError as error:
            message = f"{self.apply.name} must return the env's new observation alone: {error}"
            raise ValueError(message) from None
        hosted.observation, hosted.info = observation, {}
        return dumps_reply(None)


def seed_generators(sources: list[Any], env: Any, seed: int) -> None:
    """Seeds each generator among `sources`, torch's, and the emulator's if `env` is ALE's.

    Each new seed follows from `seed` and the generator's own next number. So it does not matter in
    which order the generators were found.
    """

    def mixed(number: Any) -> int:
        return random.Random(f"{seed} {number}").getrandbits(31)

    for each in sources:
        if isinstance(each, np.random.Generator):
            # Setting only the state would leave the seeds that `spawn` hands out.
            type(bits := each.bit_generator).__init__(bits, mixed(each.random()))
        elif isinstance(each, np.random.RandomState) or type(each) is random.Random:
            each.seed(mixed(each.random()))
        elif "_np_random_seed" in vars(each):
            each._np_random_seed = -1  # which for Gymnasium means that it is unknown
    if torch := sys.modules.get("torch"):  # the garbage collector does not list its generators
        held = gc.get_referents(*gc.get_objects())
        for each in {id(each): each for each in held if type(each) is torch.Generator}.values():
            each.manual_seed(mixed(torch.rand(1, generator=each, device=each.device).item()))
    seed_globals(mixed("globals"))
    ale, game = sys.modules.get("ale_py.env"), getattr(env, "unwrapped", env)
    if ale and isinstance(game, ale.AtariEnv):
        # The emulator's generator, for sticky actions, is only seeded when a game is loaded.
        state = game.ale.cloneState()
        game.ale.setInt("random_seed", mixed("emulator"))
        game.load_game()
        game.ale.restoreState(state)
