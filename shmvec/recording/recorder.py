"""Recorder: decides what each result means for each env, and copies it for the writer."""

import contextlib
import os
import secrets
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from shmvec.engine import check_count
from shmvec.fronts import conventions
from shmvec.native.leaf import Leaf
from shmvec.recording.files import FileSeries, new_run_folder
from shmvec.recording.header import LAYOUTS, Header
from shmvec.recording.pieces import NOTHING, START, STEP
from shmvec.recording.steps_layout import COLUMNS
from shmvec.recording.storable import Leaves, is_text
from shmvec.recording.writer import ChunkWriter
from shmvec.spaces.tree import SpaceTree
from shmvec.system.stdlib import finalizer

_Self = TypeVar("_Self")


class Recorder(VectorWrapper):
    """Writes every transition of a vector env to a new folder under `path`, which is `run_path`.

    Args:
        layout: "steps" for a row per transition, or "episodes" for one per episode.
        rows_per_file: None means 100,000 steps or 1,000 episodes, or 256 MiB if that comes first.
        compression: "lz4", "zstd" or None.
        compress_columns: The columns to compress; None means all.

    Raises TypeError for a space that cannot be stored. An error in writing is raised by the next
    `step`, `reset` or `close`.
    """

    def __init__(
        self,
        envs: VectorEnv,
        path: str | os.PathLike[str],
        layout: str = "steps",
        rows_per_file: int | None = None,
        compression: str | None = "lz4",
        compress_columns: Collection[str] | None = None,
    ) -> None:
        super().__init__(envs)
        layout = _choice("layout", layout, LAYOUTS)
        compression = _choice("compression", compression or "none", ("lz4", "zstd", "none"))
        if rows_per_file is not None:
            check_count("rows_per_file", rows_per_file, 1, " or None")
        if getattr(getattr(envs, "reward_space", None), "shape", ()):
            raise TypeError("a recording has scalar rewards, and these envs have a reward_shape")
        spaces = envs.single_observation_space, envs.single_action_space
        header = Header(layout, _env_id(envs), *spaces, run=secrets.token_hex(6))
        observations, actions = header.trees()
        self._observations = _checker(observations, (self.num_envs,))
        self._final_observation = _checker(observations, ())
        self._actions = _checker(actions, (self.num_envs,))
        mode = getattr(envs.unwrapped, "autoreset_mode", envs.metadata.get("autoreset_mode"))
        self._same_step = conventions.autoreset_mode(mode or "NextStep") == AutoresetMode.SAME_STEP
        # Envs whose next observation starts an episode. While a call is under way that is all of
        # them: should it fail or be interrupted, nobody knows which envs have moved.
        self._all = np.ones(self.num_envs, bool)
        self._starting = self._all

        compressed = _compressed(compress_columns)
        self.run_path = new_run_folder(Path(path).expanduser().absolute(), header.env_id)
        files = FileSeries(self.run_path, header, rows_per_file, compression, compressed)
        self._writer = ChunkWriter(files, header, self.num_envs)
        self._finalize = finalizer(self, self._writer.close, priority=20)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Resets the envs. An episode that this cuts short is kept, as unfinished."""
        self._writer.check()
        mask, _ = conventions.split_reset_mask(options, self.num_envs)
        starting, self._starting = self._starting, self._all
        result = self.env.reset(seed=seed, options=options)
        self._add_starts(mask, self._observations(result[0]))
        self._starting = starting & ~mask
        return result

    def step(self, actions: Any) -> Any:
        """Steps the envs and records the transitions. It waits if the disk cannot keep up."""
        self._writer.check()
        if not self._finalize.still_active():
            raise ValueError("the recorder is closed")
        action_leaves = [leaf.copy() for leaf in self._actions(actions)]  # an env may edit them
        starting, self._starting = self._starting, self._all
        result = observations, rewards, terminated, truncated, infos = self.env.step(actions)
        done = np.logical_or(terminated, truncated)
        stepped = ~starting
        if "_restart_cause" in infos:  # that step never happened
            stepped &= ~(infos["_restart_cause"] & truncated)
        stepped = self._admit(stepped, done)

        chunk = self._writer.chunk()
        frame = chunk.size
        leaves = self._observations(observations)
        chunk.kinds[frame] = stepped * STEP + (starting & ~done) * START
        for column, leaf in zip(
            chunk.observations + chunk.actions, leaves + action_leaves, strict=True
        ):
            column[frame] = leaf
        chunk.rewards[frame] = rewards
        chunk.terminated[frame] = terminated
        chunk.truncated[frame] = truncated
        restarts = self._same_step and done.any()
        for env in np.flatnonzero(done & stepped) if restarts else ():
            final = self._final_observation(infos["final_obs"][env])
            for column, leaf in zip(chunk.observations, final, strict=True):
                column[frame, env] = leaf[()]
        chunk.size += 1
        if restarts:
            self._add_starts(done, leaves)
        self._starting = ~self._all if self._same_step else done
        return result

    def _admit(self, stepped: np.ndarray, done: np.ndarray) -> np.ndarray:
        """Which of these transitions to keep."""
        return stepped

    def _add_starts(self, envs: np.ndarray, observations: Leaves) -> None:
        chunk = self._writer.chunk()
        chunk.kinds[chunk.size] = np.where(envs, START, NOTHING)
        for column, leaf in zip(chunk.observations, observations, strict=True):
            column[chunk.size, envs] = leaf[envs]
        chunk.size += 1

    def close(self, **kwargs: Any) -> None:
        """Writes what is left, unfinished episodes included, and closes the envs."""
        try:
            if "_finalize" in vars(self):
                self._finalize()
        finally:
            self.env.close(**kwargs)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LimitedRecorder(Recorder):
    """Keeps no more than `steps_left` transitions, and for each env `episodes_left` episodes."""

    def __init__(self, envs: VectorEnv, path: Any, **options: Any) -> None:
        super().__init__(envs, path, **options)
        self.steps_left = 2**62
        self.episodes_left = np.full(self.num_envs, 2**62)
        self.steps = self.episodes = 0

    def _admit(self, stepped: np.ndarray, done: np.ndarray) -> np.ndarray:
        kept = stepped & (self.episodes_left > 0)
        kept[np.flatnonzero(kept)[self.steps_left :]] = False
        self.steps_left -= (steps := int(kept.sum()))
        self.episodes_left -= kept & done
        self.steps += steps
        self.episodes += int((kept & done).sum())
        return kept

    def flush(self) -> None:
        self._writer.flush()


def _checker(tree: SpaceTree, batch: tuple[int, ...]) -> Callable[[Any], Leaves]:
    """Flattens a value, and gives each leaf its space's dtype and shape without wrapping it."""
    checks = [
        _text_check(leaf.path, batch)
        if is_text(leaf.space)
        else Leaf(leaf.path, leaf.space.dtype, batch + leaf.space.shape).conform
        for leaf in tree.leaves
    ]
    return lambda value: [
        check(part) for check, part in zip(checks, tree.flatten(value), strict=True)
    ]


def _text_check(path: str, shape: tuple[int, ...]) -> Callable[[Any], np.ndarray]:
    def check(value: Any) -> np.ndarray:
        array = np.array(value, object)
        if array.shape != shape or not all(isinstance(text, str) for text in array.flat):
            raise ValueError(f"{path} must be one string for each env")
        return array

    return check


def _choice(name: str, value: Any, choices: Collection[str]) -> str:
    if str(value).lower() not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return str(value).lower()


def _compressed(columns: Collection[str] | None) -> set[str]:
    known = (*COLUMNS, "item")
    names = known if columns is None else [columns] if isinstance(columns, str) else columns
    chosen = {_choice("each of compress_columns", name, known) for name in names}
    return chosen | {"item"} if chosen else chosen  # an episode's row holds all of the others


def _env_id(envs: Any) -> str | None:
    spec = envs.spec
    if spec is None:
        with contextlib.suppress(Exception):  # a vector env need not have get_attr
            spec = envs.unwrapped.get_attr("spec")[0]
    return None if spec is None else str(spec.id)
