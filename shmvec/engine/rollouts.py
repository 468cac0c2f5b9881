"""What an engine keeps from one rollout to the next, and the form that a rollout is returned in."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shmvec.engine.commands import REPEAT
from shmvec.native.codec import Codec
from shmvec.native.env_table import EnvTable
from shmvec.native.pacer import Pacer
from shmvec.native.rollout import RolloutRun
from shmvec.spaces.layout import SMALLEST_VIEW, BatchLayout, Kind, LayoutNode
from shmvec.system.resources import usable_cpus
from shmvec.system.segment import check_memory

MAX_CELLS = 1 << 31
_BYTES_PER_CELL = 32  # for the reward, the flags and the place of the info


@dataclass(frozen=True, eq=False)
class Rollout:
    """What `ShmVectorEnv.rollout` returns. Its arrays are time by env, and never change later.

    `observations` has one more step than the others: `actions[t]` was chosen on `observations[t]`,
    and led to `rewards[t]`, the flags, the infos and `observations[t + 1]`. Dicts and Tuples keep
    their structure, and a space that is no array has an array of objects.

    `infos` has Gymnasium's columns, each with its mask `_key`. `restarted` is only ever set with
    `max_restarts`: there the env failed and took no step, and the entry just truncates its episode.
    """

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    infos: dict[str, Any]
    restarted: np.ndarray


@dataclass
class Request:
    policy: Callable[..., Any]
    to_arrays: Callable[[Any], Any]  # for actions that are not a plain array
    steps: int
    batch_size: int | None
    # Is called every second, and at any end. It gets each env's steps that are done, those that
    # have been sent, and a function that gives the actions and results of cells, as a batch.
    listener: Callable[[np.ndarray, np.ndarray, Callable[[np.ndarray], Any]], None] | None = None


class Rollouts:
    def __init__(
        self,
        table: EnvTable,
        observations: BatchLayout,
        actions: BatchLayout,
        rewards: Any,
        workers: int,
        caller_steps: bool,
    ) -> None:
        self._table = table
        self._observations = observations
        self._actions = actions
        self._action_leaves = list(_leaves(actions.root))
        self._reward_shape = rewards
        self._new_pacer = partial(Pacer, workers=workers, may_split=not caller_steps)
        self._pacer: Pacer | None = None
        self._codecs: tuple[Codec, Codec] | None = None  # for batches, and for the whole

    def run(self, engine: Any, playing: list[int], ask: Request) -> tuple[Rollout, Any]:
        """Returns the rollout, and its last observations as a batch. See RolloutRun."""
        envs, steps, listener = len(playing), ask.steps, ask.listener
        batches, whole = self._codecs_for((steps + 1) * envs)
        self._pacer = pacer = self._pacer or self._new_pacer(envs, cpus=usable_cpus())
        leaves, reward_shape = self._action_leaves, self._reward_shape
        run = RolloutRun(engine, self._table, playing, batches, leaves, steps, reward_shape)

        def report(run: RolloutRun) -> None:
            assert listener is not None
            listener(run.done, run.sent, lambda cells: self._batch(run, cells, envs))

        first = dict.fromkeys(range(envs), REPEAT)
        run.fill(first, ask.policy, ask.to_arrays, pacer, ask.batch_size or 0, listener and report)
        columns = run.rewards, run.terminations, run.truncations
        actions = _nest(self._actions.root, iter(run.actions))
        infos = run.infos_at(np.arange(steps * envs))
        fields = run.all_observations(whole), actions, *columns, infos, run.lost
        last = run.observations_at(np.arange(envs) + steps * envs)
        return Rollout(*_by_time(fields, envs)), last

    def _batch(self, run: RolloutRun, cells: np.ndarray, envs: int) -> tuple[Any, ...]:
        """The actions, the five results of a step, and which rows a restart has lost."""
        pairs = zip(self._action_leaves, run.actions, strict=True)
        taken = (
            each[cells] if node.dtype else node.stack(list(each[cells])) for node, each in pairs
        )
        columns = run.rewards[cells], run.terminations[cells], run.truncations[cells]
        results = run.observations_at(cells + envs), *columns, run.infos_at(cells)
        return _nest(self._actions.root, taken), results, run.lost[cells]

    def _codecs_for(self, rows: int) -> tuple[Codec, Codec]:
        if rows > MAX_CELLS:
            raise ValueError(f"a rollout may have at most {MAX_CELLS} observations, not {rows}")
        if self._codecs is None or self._codecs[0].n != rows:
            layout = self._observations.resized(rows)
            others = _BYTES_PER_CELL + sum(node.row_nbytes for node in self._action_leaves)
            check_memory(layout.nbytes + rows * others, "the rollout")
            whole = self._observations.resized(rows, stack=lambda rows: np.fromiter(rows, object))
            self._codecs = Codec(layout), Codec(whole, smallest_view=SMALLEST_VIEW)
        return self._codecs


def _leaves(node: LayoutNode) -> Iterator[LayoutNode]:
    """In the order of the columns that the env table splits a batch of actions into."""
    if node.kind in (Kind.DICT, Kind.TUPLE):
        for child in node.children.values():
            yield from _leaves(child)
    else:
        yield node


def _nest(node: LayoutNode, columns: Iterator[Any]) -> Any:
    if node.kind == Kind.DICT:
        return {key: _nest(child, columns) for key, child in node.children.items()}
    if node.kind == Kind.TUPLE:
        return tuple([_nest(child, columns) for child in node.children.values()])
    return next(columns)


def _by_time(value: Any, envs: int) -> Any:
    """Splits the first axis of every array in a nested value."""
    if isinstance(value, dict):
        return {key: _by_time(each, envs) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(_by_time(each, envs) for each in value)
    return value.reshape(len(value) // envs, envs, *value.shape[1:])
