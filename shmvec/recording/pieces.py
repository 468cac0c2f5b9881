"""What passes from the recorder to the writer, and from the files to the reader."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shmvec.recording.storable import Leaves, dtype_of
from shmvec.spaces.tree import SpaceTree

# What a frame says about an env.
NOTHING, START, STEP = range(3)


@dataclass
class Piece:
    """Consecutive steps of one episode. It has one observation more than it has steps."""

    episode_id: str  # "<run>-<env>-<number>"
    observations: Leaves
    actions: Leaves
    rewards: np.ndarray
    terminated: bool = False
    truncated: bool = False
    unfinished: bool = False  # truncated by a reset, a restart or close(), not by the env

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.observations, *self.actions, self.rewards))

    def steps(self, start: int, stop: int) -> "Piece":
        """Of a piece that is not done."""
        observations = [leaf[start : stop + 1] for leaf in self.observations]
        actions = [leaf[start:stop] for leaf in self.actions]
        return Piece(self.episode_id, observations, actions, self.rewards[start:stop])

    def cut_short(self) -> "Piece":
        return replace(self, truncated=True, unfinished=True)


def joined(pieces: Sequence[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    observations = [
        np.concatenate([first, *(later[1:] for later in rest)])
        for first, *rest in zip(*(piece.observations for piece in pieces), strict=True)
    ]
    actions = [np.concatenate(leaf) for leaf in zip(*(p.actions for p in pieces), strict=True)]
    rewards = np.concatenate([piece.rewards for piece in pieces])
    return replace(pieces[-1], observations=observations, actions=actions, rewards=rewards)


class Chunk:
    """Frames: what some consecutive calls of reset() and step() gave and returned, time by env."""

    def __init__(self, observations: SpaceTree, actions: SpaceTree, frames: int, envs: int) -> None:
        def room(tree: SpaceTree) -> Leaves:
            return [
                np.empty((frames, envs, *(leaf.space.shape or ())), dtype_of(leaf.space))
                for leaf in tree.leaves
            ]

        self.size = 0
        self.kinds = np.empty((frames, envs), np.uint8)
        self.observations, self.actions = room(observations), room(actions)
        self.rewards = np.empty((frames, envs))
        self.terminated, self.truncated = np.empty((2, frames, envs), bool)


class Cutter:
    """Cuts chunks into pieces. It holds each env's latest step back until it knows what follows."""

    def __init__(self, run: str, envs: int) -> None:
        self._run = run
        self._episodes = [0] * envs
        self._held: dict[int, Piece] = {}

    def cut(self, chunk: Chunk) -> Iterator[Piece]:
        """The pieces own their memory, so they do not keep the chunk alive."""
        for env, kinds in enumerate(chunk.kinds[: chunk.size].T):
            frames = np.flatnonzero(kinds)
            for run in np.split(frames, np.flatnonzero(kinds[frames] == START)):
                if len(run):
                    yield from self._cut_run(chunk, env, run, kinds[run[0]] == START)

    def _cut_run(self, chunk: Chunk, env: int, frames: np.ndarray, starts: bool) -> Iterator[Piece]:
        held = self._held.pop(env, None)
        observations = [leaf[frames, env] for leaf in chunk.observations]
        if starts:
            if held:
                yield held.cut_short()
            self._episodes[env] += 1
            frames = frames[1:]
        elif held is None:  # the frame with its start was lost to Ctrl-C
            return
        else:
            if held:
                yield held
            pairs = zip(held.observations, observations, strict=True)
            observations = [np.concatenate([last[-1:], later]) for last, later in pairs]
        actions = [leaf[frames, env] for leaf in chunk.actions]
        name = f"{self._run}-{env}-{self._episodes[env]}"
        piece = Piece(name, observations, actions, chunk.rewards[frames, env])
        if steps := len(piece):
            piece.terminated = bool(chunk.terminated[frames[-1], env])
            piece.truncated = bool(chunk.truncated[frames[-1], env])
        if piece.done:
            yield piece
            return
        self._held[env] = piece.steps(max(steps - 1, 0), steps)
        if steps > 1:
            yield piece.steps(0, steps - 1)

    def release(self, *, final: bool) -> Iterator[Piece]:
        for env, held in self._held.items():
            self._held[env] = held.steps(len(held), len(held))
            if held:
                yield held.cut_short() if final else held
