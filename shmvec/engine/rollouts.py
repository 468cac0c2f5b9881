"""`Rollout`, and the state that an engine keeps from one rollout to the next."""

from collections.abc import Callable, Sequence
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
from shmvec.spaces.tree import Part, SpaceTree, map_leaves
from shmvec.system.resources import usable_cpus
from shmvec.system.segment import check_memory

MAX_CELLS = 1 << 31
_CONTAINERS: dict[Kind, Any] = {Kind.DICT: dict, Kind.TUPLE: lambda inner: tuple(inner.values())}
_BYTES_PER_CELL = 32  # for the reward, the flags and the place of the info


@dataclass(frozen=True, eq=False)
class Rollout:
    """What `ShmVectorEnv.rollout` returns. Its arrays are indexed by step and then by env.

    The arrays never change later. Their memory is reused or freed when you drop the last of them,
    so a training loop needs the memory of two rollouts. Dicts and Tuples keep their structure, and
    a space that is no array, such as Text, has an array of objects.

    Attributes:
        observations: One more step than the others. `actions[t]` was chosen on `observations[t]`,
            and led to `observations[t + 1]`.
        actions: In the dtype that the policy gave.
        rewards: As `step` gives them.
        terminations: As `step` gives them.
        truncations: As `step` gives them.
        infos: A column for each key, with Gymnasium's mask `_key`. A key that no step had is
            missing. Arrays of 1 KiB or more that under a quarter of the steps have are kept in an
            array of objects, which has None for the other steps.
        restarted: With `max_restarts`, True where the env failed and took no step. Such an entry
            only truncates the episode, so leave it out of training.
    """

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    infos: dict[str, Any]
    restarted: np.ndarray


@dataclass
class RolloutRequest:
    """The arguments of one rollout, as a front hands them to the engine."""

    policy: Callable[..., Any]
    to_arrays: Callable[[Any], Any]  # for actions that are not a plain array
    steps: int
    batch_size: int | None
    # The listener is called at the start, every second, and when the rollout ends or fails.
    listener: "Callable[[Progress], None] | None" = None


class Progress:
    """Reads a rollout while it runs, or after it has failed.

    A cell is one step of one env, with the number `step * envs + env`.
    """

    def __init__(self, run: RolloutRun, actions: "ActionTree") -> None:
        self.done, self.sent = run.done, run.sent  # each env's count of steps, kept up to date
        self._run, self._actions = run, actions

    def actions_at(self, cells: np.ndarray) -> Any:
        pairs = zip(self._actions.nodes, self._run.actions, strict=True)
        return self._actions.of(
            [each[cells] if node.dtype else node.stack(list(each[cells])) for node, each in pairs]
        )

    def results_at(self, cells: np.ndarray) -> tuple[tuple[Any, ...], np.ndarray]:
        """Returns the five results of `cells`, and a mask of those that a restart has lost."""
        run = self._run
        columns = run.rewards[cells], run.terminations[cells], run.truncations[cells]
        observations = run.observations_at(cells + len(self.done))
        return (observations, *columns, run.infos_at(cells)), run.lost[cells]


class Rollouts:
    """Runs an engine's rollouts. It keeps the pacer's timings and the codecs between them."""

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
        self._actions = ActionTree(actions)
        self._reward_shape = rewards
        self._new_pacer = partial(Pacer, workers=workers, may_split=not caller_steps)
        self._pacer: Pacer | None = None
        self._codecs: tuple[Codec, Codec] | None = None  # for the policy's batches, and the result

    def run(self, ask: RolloutRequest) -> tuple[Rollout, Any]:
        """Returns the rollout, and its last observations as a batch. `RolloutRun` has the loop."""
        envs, steps, listener = self._table.rows, ask.steps, ask.listener
        batches, whole = self._codecs_for((steps + 1) * envs)
        self._pacer = pacer = self._pacer or self._new_pacer(envs, cpus=usable_cpus())
        leaves, reward_shape = self._actions.nodes, self._reward_shape
        run = RolloutRun(self._table, batches, leaves, steps, reward_shape)
        progress, first = Progress(run, self._actions), dict.fromkeys(range(envs), REPEAT)
        report = None if listener is None else lambda run: listener(progress)
        run.fill(first, ask.policy, ask.to_arrays, pacer, ask.batch_size or 0, report)
        columns = run.rewards, run.terminations, run.truncations
        actions = self._actions.of(run.actions)
        infos = run.infos_at(np.arange(steps * envs), thrifty=True)
        fields = run.all_observations(whole), actions, *columns, infos, run.lost
        last = run.observations_at(np.arange(envs) + steps * envs)
        by_time = map_leaves(lambda x: x.reshape(len(x) // envs, envs, *x.shape[1:]), fields)
        return Rollout(*by_time), last

    def _codecs_for(self, rows: int) -> tuple[Codec, Codec]:
        if rows > MAX_CELLS:
            raise ValueError(f"a rollout may have at most {MAX_CELLS} observations, not {rows}")
        if self._codecs is None or self._codecs[0].n != rows:
            layout = self._observations.resized(rows)
            others = _BYTES_PER_CELL + sum(node.row_nbytes for node in self._actions.nodes)
            check_memory(layout.nbytes + rows * others, "the rollout")
            whole = self._observations.resized(rows, stack=lambda rows: np.fromiter(rows, object))
            self._codecs = Codec(layout), Codec(whole, smallest_view=SMALLEST_VIEW)
        return self._codecs


class ActionTree(SpaceTree):
    """The tree of a layout of actions, whose leaves are in the order of the env table's columns."""

    def __init__(self, layout: BatchLayout) -> None:
        def split(part: Part) -> Any:
            return part.space.children.items() if part.space.kind in _CONTAINERS else None

        super().__init__(layout.root, "actions", split)
        self.nodes: list[LayoutNode] = [leaf.space for leaf in self.leaves]

    def of(self, columns: Sequence[Any]) -> Any:
        return self.nest(columns, lambda part, inner: _CONTAINERS[part.space.kind](inner))
