"""Runs an engine's rollouts, and puts their columns together. `RolloutRun` has the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec.engine.commands import REPEAT_WITH_INFO
from shmvec.engine.rollouts import Rollout
from shmvec.engine.setup import Setup
from shmvec.native.codec import Codec
from shmvec.native.columns import Columns
from shmvec.native.env_table import EnvTable
from shmvec.native.memory import Memory
from shmvec.native.pacer import Pacer
from shmvec.native.rollout import RolloutRun
from shmvec.spaces.layout import BatchLayout, Kind, LayoutNode
from shmvec.spaces.tree import Part, SpaceTree, map_leaves
from shmvec.system.segment import check_memory, zero_array, zero_pages

MAX_CELLS = 1 << 31
_BYTES_PER_CELL = 32  # for the reward, the flags and the place of the info
_CONTAINERS: dict[Kind, Any] = {Kind.DICT: dict, Kind.TUPLE: lambda inner: tuple(inner.values())}


@dataclass
class RolloutRequest:
    """The arguments of one rollout, as a front hands them to the engine."""

    policy: Callable[..., Any]
    to_arrays: Callable[[Any], Any]  # for actions and extras that are not a plain array
    steps: int
    total_steps: int | None
    batch_size: int | None
    # The listener is called at the start, every second, and when the rollout ends or fails.
    listener: "Callable[[Progress], None] | None" = None


class ActionTree(SpaceTree):
    """The tree of a layout of actions, whose leaves are in the order of the env table's columns."""

    def __init__(self, layout: BatchLayout) -> None:
        def split(part: Part) -> Any:
            return part.space.children.items() if part.space.kind in _CONTAINERS else None

        super().__init__(layout.root, "actions", split)
        self.nodes: list[LayoutNode] = [leaf.space for leaf in self.leaves]

    def of(self, columns: Sequence[Any]) -> Any:
        return self.nest(columns, lambda part, inner: _CONTAINERS[part.space.kind](inner))


class Progress:
    """Reads a rollout while it runs, or after it has failed.

    A cell is one step of one env, with the number `step * envs + env`.
    """

    def __init__(self, run: RolloutRun, actions: ActionTree) -> None:
        self._columns, self._actions = run.columns, actions
        self.done, self.sent = run.columns.done, run.columns.sent  # by env, and kept up to date
        self.is_resumed = bool(run.carried.any())  # it goes on with an earlier rollout's steps

    def actions_at(self, cells: np.ndarray) -> Any:
        pairs = zip(self._actions.nodes, self._columns.actions, strict=True)
        return self._actions.of(
            [each[cells] if node.dtype else node.stack(list(each[cells])) for node, each in pairs]
        )

    def results_at(self, cells: np.ndarray) -> tuple[tuple[Any, ...], np.ndarray]:
        """Returns the five results of `cells`, and a mask of those that a restart has lost."""
        columns, after = self._columns, cells + len(self.done)
        numbers = columns.rewards[cells], columns.terminations[cells], columns.truncations[cells]
        results = columns.observations_at(after), *numbers, columns.infos.merged(after)
        return results, columns.lost[cells]


class Rollouts:
    """Keeps the pacer's timings and the codecs from one rollout to the next."""

    def __init__(
        self,
        table: EnvTable,
        observations: BatchLayout,
        actions: BatchLayout,
        reward_shape: Any,
        setup: Setup,
        pacer: Pacer,
    ) -> None:
        self._table, self._envs = table, observations.n
        self._observations, self._actions = observations, ActionTree(actions)
        self._reward_shape, self._setup = reward_shape, setup
        self._pacer = pacer
        self._firsts = np.cumsum([0, *(setup.sizes or [1] * self._envs)])[:-1]
        self._entries = np.zeros(self._envs, np.int64)  # by env, in all rollouts so far
        self._shortest = 0  # the fewest entries of an env, in the last rollout
        self._codecs: dict[tuple[int, int], tuple[BatchLayout, Codec, Codec]] = {}

    def run(self, ask: RolloutRequest) -> tuple[Rollout, Any]:
        """Returns the rollout, and its last observations as a batch."""
        envs, listener, has_total = self._envs, ask.listener, ask.total_steps is not None
        entries = ask.total_steps or ask.steps * envs
        replies = self._in_envs("total_steps", ask.total_steps) or ask.steps * self._table.rows
        batch_size = self._in_envs("batch_size", ask.batch_size)
        if (places := (ask.steps + 1) * envs) > MAX_CELLS:
            raise ValueError(f"a rollout may have at most {MAX_CELLS} observations, not {places}")
        nodes = *self._observations.nodes, *self._actions.nodes
        size = _BYTES_PER_CELL + sum(node.row_nbytes for node in nodes)
        check_memory((entries + envs) * size, "the rollout")
        columns = self._columns(ask.steps, in_area=not has_total)
        # The envs with the fewest entries go first, so that small totals favour no env.
        order = self._entries[self._firsts].argsort(kind="stable").tolist()
        new_carry = partial(self._columns, 1, in_area=False)
        run = RolloutRun(self._table, columns, replies, new_carry, order)
        report = None if listener is None else lambda run: listener(Progress(run, self._actions))
        run.fill(REPEAT_WITH_INFO, ask.policy, ask.to_arrays, self._pacer, batch_size, report)
        self._entries += columns.done
        self._shortest = int(columns.done.min())
        last = columns.observations_at(columns.done * envs + np.arange(envs))
        return self._result(run, ask.steps, has_total), last

    def finish_carried(self) -> None:
        """Waits for the carried steps, and stores their results in the carry.

        That frees their envs for a call. If one has failed, its error is raised.
        """
        table, carry = self._table, self._table.carry
        if table.find("step", 1) and not table.is_rolling:
            table.wait()
            for row in table.find("ready"):
                carry.take_reply(table, row)

    def _in_envs(self, name: str, rows: int | None) -> int:
        """Returns how many envs have that many rows, or 0 for None."""
        sizes = set(self._setup.sizes or [1])
        if rows is not None and (len(sizes) > 1 or rows % min(sizes)):
            raise ValueError(
                f"{name} is {rows}, but a batched env steps all its rows together. So it needs "
                f"batches of one size, and must be a multiple of that. These have {sorted(sizes)}"
                " rows. Under make_vec, num_workers sets the number of batches"
            )
        return (rows or 0) // min(sizes)

    def _columns(self, steps: int, in_area: bool) -> Columns:
        layout, codec, _ = self._codecs_for(steps, in_area)
        dense = min(steps, self._shortest) * self._envs  # these observations will hardly be padding
        ranges = [(node.offset, dense * node.row_nbytes) for node in layout.nodes]
        memory = None if in_area else Memory.borrow(zero_pages(codec.nbytes, ranges))
        return Columns(
            self._envs, codec, memory, self._actions.nodes, self._reward_shape, self._setup.sizes
        )

    def _codecs_for(self, steps: int, in_area: bool) -> tuple[BatchLayout, Codec, Codec]:
        """Returns the layout, the codec for the policy's batches, and the one for the result."""
        if (key := (steps, in_area)) not in self._codecs:
            if len(self._codecs) > 2:
                self._codecs.clear()
            layout = self._observations.resized(places := (steps + 1) * self._envs)
            whole = self._observations.resized(places, stack=lambda rows: np.fromiter(rows, object))
            # Small leaves are copied out of an area, to free it. A copy would fill in any padding.
            result = Codec(whole, smallest_view=self._setup.smallest_view * in_area)
            self._codecs[key] = layout, Codec(layout), result
        return self._codecs[key]

    def _result(self, run: RolloutRun, steps: int, has_total: bool) -> Rollout:
        columns, envs = run.columns, self._envs
        cells = np.flatnonzero(np.arange(columns.done.max())[:, None] < columns.done)
        store, after = columns.infos, cells + envs
        infos = store.merged(after, thrifty=True) if self._setup.merge_infos else store.each(after)
        if len(cells) < steps * envs:
            infos = map_leaves(partial(_padded, cells, steps * envs), infos)
        codec = self._codecs_for(steps, not has_total)[2]
        fields = {
            "observations": columns.all_observations(codec, run.hand_out()),
            "actions": self._actions.of(columns.actions),
            "rewards": columns.rewards,
            "terminations": columns.terminations,
            "truncations": columns.truncations,
            "infos": infos,
            "restarted": columns.lost,
            "extras": columns.extras,
            "valid": columns.valid,
            "starts": columns.starts,
        }
        return Rollout(
            **map_leaves(
                lambda each: each.reshape(len(each) // envs, envs, *each.shape[1:]), fields
            ),
            lengths=columns.done.copy(),
            carried=run.carried & (columns.done > 0),
            _is_same_step=self._setup.autoreset == AutoresetMode.SAME_STEP,
        )


def _padded(cells: np.ndarray, count: int, values: np.ndarray) -> np.ndarray:
    """Returns a column of `count` cells, with `values` in `cells`."""
    shape = count, *values.shape[1:]
    column = np.full(shape, None) if values.dtype == object else zero_array(shape, values.dtype)
    column[cells] = values
    return column
