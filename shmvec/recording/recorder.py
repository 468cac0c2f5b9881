"""Recorder: decides what each result means for each env, and copies it for the writer."""

import math
import os
import secrets
import threading
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from shmvec.engine import Progress, Rollout, Snapshot, check_count, final_observation
from shmvec.fronts import conventions
from shmvec.fronts.lockstep import lost_rows
from shmvec.fronts.vector import ShmVectorEnv
from shmvec.native.infos import merge_dicts
from shmvec.recording.chunks import NOTHING, START, STEP
from shmvec.recording.files import FileSeries, new_run_folder
from shmvec.recording.flattening import flattener
from shmvec.recording.header import LAYOUTS, Header
from shmvec.recording.notes import NoteTaker
from shmvec.recording.origin import as_json, origin_of
from shmvec.recording.steps_layout import COLUMNS
from shmvec.recording.storable import Leaves, stored_space
from shmvec.recording.writer import ChunkWriter
from shmvec.system.interrupts import Interrupts
from shmvec.system.paths import local_path
from shmvec.system.stdlib import finalizer

_IMAGE_VALUES = 4096  # with this many values in an observation, the steps layout is far slower

_Self = TypeVar("_Self")


@dataclass
class _Rolling:
    """How far the recording of a rollout has got."""

    interrupts: Interrupts
    starting: np.ndarray  # as `Recorder._starting`, after the steps that are recorded
    recorded: np.ndarray  # each env's count of steps
    progress: Progress | None = None

    def cells(self, chosen: np.ndarray) -> np.ndarray:
        """The next cell of each `chosen` env. The other rows get one of those, as a filler."""
        cells = self.recorded * len(chosen) + np.arange(len(chosen))
        return np.where(chosen, cells, cells[chosen][0])


class Recorder(VectorWrapper):
    """Wraps any Gymnasium vector env, and writes its transitions to a new folder under `path`.

    Args:
        envs: The vector env, in any autoreset mode. Its spaces may be Box, Discrete, MultiDiscrete,
            MultiBinary and Text, in any nesting of Tuple and Dict with string keys. Another space
            of strings is stored as Text, and a registered space as its storage space. Anything
            else, an empty leaf, Text that allows NUL, and vector rewards are refused.
        path: A local folder. It may start with `~` or `file://`, and other URLs are refused.
        layout: "steps" for a row per transition, or "episodes" for one per episode. Episodes are
            many times faster for images, so "steps" warns from 4,096 values in an observation.
        rows_per_file: None means 100,000 steps or 1,000 episodes, or 256 MiB before compression if
            that comes first.
        compression: "lz4", "zstd" or None. It is Parquet's own, so RLlib needs no setting for it.
        compress_columns: The columns to compress, with "infos" and "extras" for those; None means
            all. Any name compresses an episode's `item`.
        infos: The keys of the infos to store. Infos of resets are not stored, and `close()` warns
            of a key that never came.
        metadata: A dict to keep with the run, up to 1 MiB as JSON. NumPy values and paths will do.

    Attributes:
        run_path: The folder of this run.

    Observations are stored in their space's dtype. Actions keep the dtype that you gave, so that an
    episode replays exactly. If that dtype changes, later actions are stored in one wide enough for
    all.

    A reset step is no transition, and neither is the step that a restart has lost. An episode that
    a reset, a restart or `close()` cuts short is kept, marked truncated and `unfinished`. If the
    vector env's `step` raises, every episode ends there in that way. After a malformed action or
    extra they just go on. If the recorder lies directly on a `ShmVectorEnv`, an episode that
    has ended in the failed call is still recorded whole, even if its own same-step autoreset is
    what has failed. For that, the error waits up to 5 s for the other envs' steps.

    An error in writing is raised by the next `step`, `reset`, `flush` or `close`. It names the
    path, and earlier files stay whole. `call`, `get_attr`, `set_attr`, `apply`, `snapshot`,
    `restore` and `set_state` go to the vector env, whose other methods are on `unwrapped`.
    """

    def __init__(
        self,
        envs: VectorEnv,
        path: str | os.PathLike[str],
        layout: str = "steps",
        rows_per_file: int | None = None,
        compression: str | None = "lz4",
        compress_columns: Collection[str] | None = None,
        *,
        infos: Collection[str] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(envs)
        layout = _choice("layout", layout, LAYOUTS)
        compression = _choice("compression", compression or "none", ("lz4", "zstd", "none"))
        if rows_per_file is not None:
            check_count("rows_per_file", rows_per_file, 1, " or None")
        if getattr(getattr(envs, "reward_space", None), "shape", ()):
            raise TypeError("a recording has scalar rewards, and these envs have a reward_shape")
        root, compressed = local_path(path), _compressed(compress_columns)
        self._notes = NoteTaker(infos, self.num_envs)
        self._header = header = _header(envs, layout, self._notes.names, metadata)
        batch = (self.num_envs,)
        self._observations = flattener(envs.single_observation_space, "observation", batch)
        self._final_observation = flattener(envs.single_observation_space, "observation", ())
        self._actions = flattener(envs.single_action_space, "action", batch, as_given=True)
        mode = getattr(envs.unwrapped, "autoreset_mode", envs.metadata.get("autoreset_mode"))
        self._same_step = conventions.autoreset_mode(mode or "NextStep") == AutoresetMode.SAME_STEP
        # Envs whose next observation starts an episode. While a call is under way that is all of
        # them: should it fail or be interrupted, nobody knows which envs have moved.
        self._all = np.ones(self.num_envs, bool)
        self._none = ~self._all
        self._starting = self._starting_if_resumed = self._all
        # Only a vector env without wrappers can give the steps that its failure would drop.
        self._direct = envs if isinstance(envs, ShmVectorEnv) else None
        self._rolling: _Rolling | None = None
        self._lock = threading.RLock()  # a rollout may run on another thread than `close`

        self.run_path = new_run_folder(root, header.env_id)
        files = FileSeries(self.run_path, header, rows_per_file, compression, compressed)
        self._writer = ChunkWriter(files, header, self.num_envs)
        self._finalize = finalizer(self, self._writer.close_unasked, priority=20)
        if isinstance(envs.unwrapped, ShmVectorEnv):
            envs.unwrapped._historians.add(self)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Resets the envs. An episode that this cuts short is kept, as unfinished."""
        self._writer.check()
        mask, _ = conventions.split_reset_mask(options, self.num_envs)
        starting, self._starting = self._starting, self._all
        result = self.env.reset(seed=seed, options=options)
        if self._header.origin["seed"] is None:
            self._header.origin["seed"] = as_json(seed)[0]
        self._add_starts(mask, self._observations(result[0]))
        self._starting = starting & ~mask
        return result

    def step(self, actions: Any, extras: Mapping[str, Any] | None = None) -> Any:
        """Steps the envs and records the transitions. It waits if the disk cannot keep up.

        Args:
            actions: A batch of actions.
            extras: Batches to store with the actions, as arrays, lists or tensors, under the same
                keys on every step. Other wrappers do not pass them on, so keep the recorder
                outermost.

        An extra or an info is a number, an array or a string; an info may also be a dict of those,
        or None. Each key keeps the shape and type that it first had, though float32 may follow
        float64, and the like. Anything else, such as an integer after a float, is a `ValueError`.
        `SyncVectorEnv` casts all envs' infos to the first env's type before the recorder sees them.

        There may be 1,024 names, all strings that do not start with `_`. An extra cannot have the
        name of a column, nor RLlib's `t`, `type`, `dones`, `agent_id`, `agent_index`, `module_id`
        or `unroll_id`.
        """
        self._check_open()
        notes = self._notes.take_extras(extras)
        action_leaves = [leaf.copy() for leaf in self._actions(actions)]  # an env may edit them
        starting, self._starting = self._starting, self._all
        if self._direct is None:
            result = self.env.step(actions)
        else:
            keep = partial(self._record_endings, action_leaves, notes, starting)
            try:
                self._direct._engine.salvage_with(keep)
                result = self._direct.step(actions)
            finally:
                self._direct._engine.salvage_with(None)
        batch = self._observations(result[0]), *result[1:]
        self._record(action_leaves, notes, batch, starting, lost_rows(self.env), None)
        self._check_open()  # after a close() in a signal's handler, this step was not stored
        return result

    def rollout(
        self,
        policy: Any,
        steps: int,
        *,
        total_steps: int | None = None,
        batch_size: int | None = None,
    ) -> Rollout:
        """Runs the vector env's `rollout`, and records its transitions while it runs.

        The recorder must lie directly on a `ShmVectorEnv`. It stores no extras; `step` does. After
        an error or Ctrl-C, the steps that had arrived are recorded. A step that `total_steps` has
        left under way is recorded by the next rollout.
        """
        self._check_open()
        if self._direct is None:
            raise TypeError(f"a rollout needs a ShmVectorEnv, not a {type(self.env).__name__}")
        self._notes.take_extras(None)
        if self._rolling:  # the policy has called this, which the vector env refuses
            return self._direct.rollout(policy, steps)

        def listener(progress: Progress) -> None:
            if rolling.progress is None and progress.is_resumed:
                rolling.starting = self._starting_if_resumed
            rolling.progress = progress
            self._writer.check()
            self._catch_up()

        with Interrupts() as interrupts:
            rolling = _Rolling(interrupts, self._starting, np.zeros(self.num_envs, np.int64))
            try:
                self._rolling, self._starting = rolling, self._all
                self._direct._engine.salvage_with(self._keep_last_steps)
                return self._direct._rollout(policy, steps, total_steps, batch_size, listener)
            finally:
                try:
                    self._catch_up()
                finally:
                    self._rolling = None
                    self._direct._engine.salvage_with(None)
                # The episode of an env whose step is not recorded cannot go on, unless the next
                # rollout brings that step.
                sent = rolling.progress.sent if rolling.progress else 0
                if rolling.progress:
                    self._starting_if_resumed = rolling.starting
                self._starting = rolling.starting | (rolling.recorded < sent)

    def _catch_up(self) -> None:
        """Records the steps that have arrived in the rollout under way, if there is one.

        Each frame holds the next step of every env that has one left. Signals wait meanwhile,
        since a handler may call `close()`.
        """
        if (rolling := self._rolling) is None:
            return
        with self._lock, rolling.interrupts.held():
            progress = None if self._writer.closing else rolling.progress
            done = progress.done.copy() if progress else 0
            while progress and (moved := rolling.recorded < done).any():
                cells = rolling.cells(moved)
                (observations, *rest), lost = progress.results_at(cells)
                actions = self._actions(progress.actions_at(cells))
                batch, starting = (self._observations(observations), *rest), rolling.starting
                rolling.starting, rolling.recorded = self._all, rolling.recorded + moved
                self._record(actions, [], batch, starting, np.flatnonzero(lost), moved)
                rolling.starting, self._starting = self._starting, self._all

    def _keep_last_steps(self, steps: dict[int, tuple[Any, ...]]) -> None:
        """Records the steps that were under way in a rollout when an env failed."""
        self._catch_up()
        rolling = self._rolling
        assert rolling and rolling.progress
        is_due = rolling.recorded < rolling.progress.sent
        if steps := {row: step for row, step in steps.items() if is_due[row]}:
            actions = self._actions(rolling.progress.actions_at(rolling.cells(is_due)))
            with self._lock:
                self._record_each(actions, [], rolling.starting, steps)

    def _record_endings(
        self, action_leaves: Leaves, notes: Any, starting: Any, steps: dict[int, tuple[Any, ...]]
    ) -> None:
        """Of the steps in a `step` that has failed, records those that have ended an episode."""
        endings = {row: step for row, step in steps.items() if step[2] or step[3]}
        self._record_each(action_leaves, notes, starting, endings)

    def _record_each(
        self, action_leaves: Leaves, notes: Any, starting: Any, steps: dict[int, tuple[Any, ...]]
    ) -> None:
        """Records the steps that some envs took in a call that then failed. All episodes end."""
        if not steps or self._writer.closing:
            return
        moved = np.isin(np.arange(self.num_envs), list(steps))
        filler = next(iter(steps.values()))
        rows = (steps.get(row, filler) for row in range(self.num_envs))
        observations, *columns, infos = zip(*rows, strict=True)
        leaves = zip(*map(self._final_observation, observations), strict=True)
        batch = list(map(np.stack, leaves)), *map(np.array, columns), merge_dicts(list(infos))
        try:
            self._record(action_leaves, notes, batch, starting, [], moved)
        finally:
            self._starting = self._all

    def _record(
        self, action_leaves: Leaves, notes: Any, result: Any, starting: Any, lost: Any, moved: Any
    ) -> None:
        """Copies one batch of results, with the observations as leaves, into the writer's chunk.

        `lost` has the rows whose step a restart has lost. `moved` is a mask of the rows that have
        taken a step, or None if all have.
        """
        leaves, rewards, terminated, truncated, infos = result
        done, stepped, resting = np.logical_or(terminated, truncated), ~starting, None
        if moved is not None:
            resting = starting & ~moved
            done, stepped, starting = done & moved, stepped & moved, starting & moved
        if len(lost):
            stepped[lost] = False
        if self._notes.names:
            notes += self._notes.take_infos(infos, stepped, done if self._same_step else self._none)
        stepped = self._admit(stepped, done)

        chunk = self._writer.chunk(action_leaves)
        frame = chunk.size
        chunk.kinds[frame] = stepped * STEP + (starting & ~done) * START
        for column, leaf in zip(
            chunk.observations + chunk.actions, leaves + action_leaves, strict=True
        ):
            column[frame] = leaf
        chunk.rewards[frame] = rewards
        chunk.terminated[frame] = terminated
        chunk.truncated[frame] = truncated
        if notes:
            chunk.notes[frame] = notes
            chunk.notes_nbytes += sum(values[:1].nbytes for *_, values in notes) * self.num_envs
        else:
            chunk.notes.pop(frame, None)  # a step that failed half way may have left notes here
        restarts = self._same_step and done.any()
        for env in np.flatnonzero(done & stepped) if restarts else ():
            final = self._final_observation(final_observation(infos, env))
            for column, leaf in zip(chunk.observations, final, strict=True):
                column[frame, env] = leaf[()]
        chunk.size += 1
        if restarts:
            self._add_starts(done, leaves)
        ended = self._none if self._same_step else done
        self._starting = ended if resting is None else ended | resting

    def flush(self) -> None:
        """Returns when every episode that has ended is on disk.

        Each call finishes a file, so call it for a checkpoint and not on every step.
        """
        self._check_open()
        self._writer.flush()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls the method `name` of every env, and returns the results. Nothing is recorded."""
        return self._inner.call(name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Returns each env's attribute `name`."""
        return self._inner.get_attr(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of each env. A list or tuple holds one value for each."""
        self._inner.set_attr(name, values)

    def apply(self, fn: Callable[..., Any], /, *args: Any, **options: Any) -> tuple[Any, ...]:
        """Runs `fn(env, *args)` in each env, as `ShmVectorEnv.apply` does. Nothing is recorded."""
        return self._inner.apply(fn, *args, **options)

    def snapshot(self, index: int) -> Snapshot:
        """Returns a snapshot of one env, as `ShmVectorEnv.snapshot` does."""
        return self._inner.snapshot(index)

    def restore(self, snapshot: Snapshot, indices: Any = None, seed: Any = None) -> Any:
        """As `ShmVectorEnv.restore`. Each row's episode ends as unfinished, and another starts."""
        return self._inner.restore(snapshot, indices, seed)

    def set_state(self, fn: Callable[[Any, Any], Any], states: Any, indices: Any = None) -> Any:
        """As `ShmVectorEnv.set_state`. It ends the rows' episodes as `restore` does."""
        return self._inner.set_state(fn, states, indices)

    def _cut(self, rows: np.ndarray) -> None:
        self._starting = self._starting | rows

    def _go_on(self, rows: np.ndarray, observations: Any) -> None:
        """Wrappers in between have not seen these observations, so their next one is the start."""
        if self._direct is not None and not self._writer.closing:
            self._add_starts(rows, self._observations(observations))
            self._starting = self._starting & ~rows

    @property
    def valid(self) -> np.ndarray:
        """Which rows of the last batch are real transitions, as `ShmVectorEnv.valid` tells."""
        return self._inner.valid

    @property
    def _inner(self) -> Any:
        return self.env.unwrapped

    def _check_open(self) -> None:
        self._writer.check()
        if self._writer.closing:
            raise ValueError("the recorder is closed")

    def _admit(self, stepped: np.ndarray, done: np.ndarray) -> np.ndarray:
        """Returns a mask of the transitions to keep. A subclass may keep fewer than all."""
        return stepped

    def _add_starts(self, envs: np.ndarray, observations: Leaves) -> None:
        chunk = self._writer.chunk()
        chunk.kinds[chunk.size] = np.where(envs, START, NOTHING)
        for column, leaf in zip(chunk.observations, observations, strict=True):
            column[chunk.size, envs] = leaf[envs]
        chunk.size += 1

    def close(self, *arguments: Any, **keywords: Any) -> None:
        """Writes what is left, unfinished episodes included, and closes the envs.

        Ctrl-C takes effect once everything is written.
        """
        is_open = "_finalize" in vars(self) and self._finalize.still_active()
        try:
            if is_open:
                with self._lock:
                    try:
                        self._catch_up()  # a signal's handler may close in the middle of a rollout
                    finally:
                        self._writer.close()
                self._finalize.cancel()
        finally:
            self.env.close(*arguments, **keywords)
        if is_open and (unseen := self._notes.unseen):
            warnings.warn(f"no recorded step had these infos: {unseen}", stacklevel=2)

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


def _header(envs: VectorEnv, layout: str, infos: list[str], metadata: Any) -> Header:
    observations = stored_space(envs.single_observation_space, "observation")
    actions = stored_space(envs.single_action_space, "action")
    origin = origin_of(envs, metadata)
    env_id = str(envs.spec.id) if envs.spec else origin["spec"] and str(origin["spec"]["id"])
    header = Header(layout, env_id, observations, actions, secrets.token_hex(6), infos, origin)
    values = sum(math.prod(leaf.space.shape or ()) for leaf in header.trees[0].leaves)
    if layout == "steps" and values >= _IMAGE_VALUES:
        warnings.warn(
            f'an observation has {values} values, which layout="episodes" (--layout episodes) '
            "records many times faster than the steps layout",
            stacklevel=3,
        )
    return header


def _choice(name: str, value: Any, choices: Collection[str]) -> str:
    if str(value).lower() not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return str(value).lower()


def _compressed(columns: Collection[str] | None) -> set[str]:
    known = (*COLUMNS, "infos", "extras", "item")
    names = known if columns is None else [columns] if isinstance(columns, str) else columns
    chosen = {_choice("each of compress_columns", name, known) for name in names}
    return chosen | {"item"} if chosen else chosen  # an episode's row holds all of the others
