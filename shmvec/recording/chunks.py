"""Chunks, which hold results in order of time, and how they are cut into pieces of episodes.

The recorder adds a *frame* for each call of reset() or step(). A frame has an entry for every env.
"""

from collections.abc import Iterator

import numpy as np

from shmvec.recording.pieces import Key, Notes, Piece, blank_like, mask_key
from shmvec.recording.storable import Leaves, dtype_of
from shmvec.spaces.tree import SpaceTree

# What a frame holds for an env: nothing, the first observation of an episode, or a step.
NOTHING, START, STEP = range(3)

# One step's infos and extras. Each item has a key, a mask of the envs that have that key (None for
# all envs), and the values of those envs.
FrameNotes = list[tuple[Key, np.ndarray | None, np.ndarray]]


class Chunk:
    """The frames of some consecutive calls of reset() and step(): their actions and results.

    The arrays are indexed by frame, and then by env.
    """

    def __init__(
        self,
        observations: SpaceTree,
        actions: SpaceTree,
        frames: int,
        envs: int,
        action_dtypes: list[np.dtype] | None,
    ) -> None:
        """`action_dtypes` are None until the run has had an action."""

        def room(tree: SpaceTree, dtypes: list[np.dtype] | None = None) -> Leaves:
            shapes = [(frames, envs, *(leaf.space.shape or ())) for leaf in tree.leaves]
            dtypes = dtypes or [dtype_of(leaf.space) for leaf in tree.leaves]
            return list(map(np.empty, shapes, dtypes))

        self.action_dtypes = action_dtypes
        self.size = 0  # the first `size` frames are complete, and never change
        self.next: Chunk | None = None  # once it is set, `size` is final
        self.kinds = np.empty((frames, envs), np.uint8)
        self.observations, self.actions = room(observations), room(actions, action_dtypes)
        self.rewards = np.empty((frames, envs))
        self.terminated, self.truncated = np.empty((2, frames, envs), bool)
        self.notes: dict[int, FrameNotes] = {}
        self.notes_nbytes = 0

    def dtypes_to_hold(self, actions: Leaves) -> list[np.dtype]:
        """The dtypes in which to store `actions`: the run's so far, widened if these need that."""
        given = [leaf.dtype for leaf in actions]
        if self.action_dtypes is None or given == self.action_dtypes:
            return given
        return list(map(np.promote_types, self.action_dtypes, given))


class Cutter:
    """Cuts chunks into pieces.

    Each env's latest step is held back until the env's next frame, or until `release`. If a reset
    comes next, that step can then still be marked as the end of an unfinished episode.
    """

    def __init__(self, run: str, envs: int) -> None:
        self._run = run
        self._episodes = [0] * envs
        self._held: dict[int, Piece] = {}
        self._known: Notes = {}  # an empty array for each key so far, with its dtype and shape

    def cut(self, chunk: Chunk, start: int, stop: int) -> Iterator[Piece]:
        """Yields the pieces in the frames from `start` up to `stop`.

        The pieces own their memory, so they do not keep the chunk alive.
        """
        notes = self._notes_of(chunk, start, stop)
        for env, kinds in enumerate(chunk.kinds[:stop].T):
            frames = start + np.flatnonzero(kinds[start:])
            for run in np.split(frames, np.flatnonzero(kinds[frames] == START)):
                if len(run):
                    yield from self._cut_run(chunk, notes, env, run)

    def release(self, *, final: bool) -> Iterator[Piece]:
        """Yields the steps that are held back. With `final`, their episodes end as unfinished."""
        for env, held in self._held.items():
            self._held[env] = held.steps(len(held), len(held))
            if held:
                yield held.cut_short() if final else held

    def _notes_of(self, chunk: Chunk, start: int, stop: int) -> Notes:
        """The frames' notes as arrays by frame and env, for every key that the run has had."""
        given = [(i, *note) for i in range(start, stop) for note in chunk.notes.get(i, ())]
        for _, key, envs, values in given:
            if key not in self._known:
                self._known[key] = blank_like(values, 0)
                if envs is not None:
                    self._known[mask_key(key)] = np.zeros(0, bool)
        shape = stop, len(self._episodes)
        dense = {key: blank_like(values, *shape) for key, values in self._known.items()}
        for frame, key, envs, values in given:
            if envs is None:
                dense[key][frame] = values
            else:
                dense[key][frame, envs] = values
                dense[mask_key(key)][frame, envs] = True
        return dense

    def _cut_run(self, chunk: Chunk, notes: Notes, env: int, frames: np.ndarray) -> Iterator[Piece]:
        held = self._held.pop(env, None)
        if chunk.kinds[frames[0], env] == START:
            if held:
                yield held.cut_short()
            self._episodes[env] += 1
            observations = [leaf[frames, env] for leaf in chunk.observations]
            first_step, frames = 0, frames[1:]
        elif held is None:  # the frame with its start was lost to Ctrl-C
            return
        else:
            if held:
                yield held
            first_step = held.first_step + len(held)
            # The first row must be the held piece's last observation. Taking a spare row and
            # overwriting it saves copying the other rows a second time.
            padded = np.concatenate([frames[:1], frames])
            observations = [leaf[padded, env] for leaf in chunk.observations]
            for leaf, last in zip(observations, held.observations, strict=True):
                leaf[0] = last[-1]
        piece = Piece(
            f"{self._run}-{env}-{self._episodes[env]}",
            first_step,
            observations,
            [leaf[frames, env] for leaf in chunk.actions],
            chunk.rewards[frames, env],
            {key: values[frames, env] for key, values in notes.items()},
        )
        if steps := len(piece):
            piece.terminated = bool(chunk.terminated[frames[-1], env])
            piece.truncated = bool(chunk.truncated[frames[-1], env])
        if piece.done:
            yield piece
            return
        self._held[env] = piece.steps(max(steps - 1, 0), steps)
        if steps > 1:
            yield piece.steps(0, steps - 1)
