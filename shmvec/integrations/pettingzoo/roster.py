"""The roster: the caller's list of the agents, which splits the engine's batches among them."""

import copy
import math
from collections.abc import Mapping
from itertools import compress, zip_longest
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from shmvec.engine import Batch, Description, Setup
from shmvec.native.agents import Flag, blank_row
from shmvec.spaces.layout import BatchLayout
from shmvec.spaces.tree import SpaceTree

TERMINATED, TRUNCATED, PRESENT, ALIVE = map(int, Flag)

Infos = list[dict[Any, Any]]  # one for each agent, env by env; an empty list if all are empty


class Roster:
    """The roster of envs whose observations and actions are dicts by agent.

    The engine knows one reward and two flags for each env. So the agents' own rewards and flags
    travel as arrays in the observation, under the key None.
    """

    _keyless = True  # the agents' names are not sent, which saves a tenth of a cheap step

    def __init__(self, descriptions: list[Description]) -> None:
        self.observation_spaces, self.action_spaces = first = _by_agent(descriptions[0])
        self.agents = list(self.observation_spaces)
        self.envs = len(descriptions)
        for env, description in enumerate(descriptions):
            if description is not descriptions[0]:
                _check_alike(env, _by_agent(description), first)

    def setup(self, autoreset: AutoresetMode) -> Setup:
        observations, actions = self._of_one_env()
        rewards = spaces.Box(-np.inf, np.inf, (len(self.agents),), np.float64)
        flags: Any = spaces.Box(0, 1, (len(Flag), len(self.agents)), np.bool_)
        parts: list[Any] = [*observations.items(), (None, spaces.Tuple((rewards, flags)))]
        return Setup(
            spaces.Dict(parts),
            actions,
            autoreset,
            lockstep=True,
            merge_infos=False,
            keyless=self._keyless,
            cut_short=self._cut_short,
        )

    def split(self, batch: Any) -> tuple[np.ndarray, np.ndarray, Infos]:
        """Takes out the rewards (env, agent), the flags (env, flag, agent) and the agents' infos.

        Where an env was reset in the same step, the results are those of the episode that ended.
        """
        observations, _, _, _, infos, restarts = batch
        rewards, flags = observations.pop(None)
        each: Infos = []
        for env, info in enumerate(infos if any(infos) else ()):
            each += (own := self._infos_of(info))
            for agents_own in own if env in restarts else ():
                restarts[env].tell(agents_own)
            if (final := info.get("final_obs")) is not None:
                rewards[env], ending = final[None]
                flags[env, :PRESENT] = ending[:PRESENT]
                flags[env, PRESENT] |= ending[PRESENT]
                last = self._observations_of(final), self._infos_of(info["final_info"])
                for agents_own in last[1] if env in restarts and restarts[env].lost else ():
                    restarts[env].tell(agents_own)
                for place in np.flatnonzero(ending[PRESENT]).tolist():
                    own[place].update(final_obs=last[0][place], final_info=last[1][place])
        return rewards, flags, each

    def common_infos(self, infos: Infos) -> Infos:
        """Returns each env's infos that belong to no agent, or an empty list if no env has any."""
        common = [dict(info.get(None, ())) for info in (infos if any(infos) else ())]
        for own, info in zip(common, infos, strict=False):
            if final := info.get("final_info", {}).get(None):
                own["final_info"] = final
        return common if any(common) else []

    def _of_one_env(self) -> tuple[Mapping[Any, Space], Space]:
        return self.observation_spaces, spaces.Dict(list(self.action_spaces.items()))

    def _observations_of(self, observation: Any) -> list[Any]:
        return [observation[agent] for agent in self.agents]

    def _infos_of(self, info: dict[Any, Any]) -> Infos:
        return [info.get(place) or {} for place in range(len(self.agents))]

    def _cut_short(self, last: dict[Any, Any]) -> dict[Any, Any]:
        """Returns the observation for a step that a restart has lost, given the `last` good one."""
        alive, flags = last[None][1][ALIVE], np.zeros_like(last[None][1])
        flags[TRUNCATED] = flags[PRESENT] = alive
        space = spaces.Dict(list(self.observation_spaces.items()))
        blanks = blank_row(BatchLayout(space, 1, "observation", packed=True))
        kept = {agent: last[agent] for agent in compress(self.agents, alive)}
        return {**blanks, **kept, None: (np.zeros(len(alive)), flags)}


class RowRoster(Roster):
    """The roster of envs whose observations and actions are arrays with a row for each agent."""

    _keyless = False

    def __init__(self, descriptions: list[Description]) -> None:
        super().__init__(descriptions)
        self.rows = self.envs * len(self.agents)
        self.observation_space = self.observation_spaces[self.agents[0]]
        self.action_space = self.action_spaces[self.agents[0]]
        self._observations = SpaceTree(self.observation_space, "observation")
        self._actions = SpaceTree(self.action_space, "actions")

    def actions_by_env(self, actions: Any) -> Any:
        tree, grouped = self._actions, []
        for leaf, batch in zip(tree.leaves, tree.flatten(actions), strict=True):
            if isinstance(batch, list):
                self._check_given(batch)
            array, shape = np.asarray(batch), (self.rows, *leaf.space.shape)
            if array.shape[:1] != shape[:1] or array.size != math.prod(shape):
                raise ValueError(
                    f"{leaf.path} has shape {array.shape}, expected {shape}: a row for each of "
                    f"{len(self.agents)} agents in {self.envs} envs"
                )
            grouped.append(array.reshape(self.envs, len(self.agents), *array.shape[1:]))
        return _nest(tree, grouped)

    def batch_by_row(self, batch: Any) -> Batch:
        rewards, flags, each = self.split(batch)
        leaves = self._observations.flatten(batch[0]["rows"])
        rows = [leaf.reshape(self.rows, *leaf.shape[2:]) for leaf in leaves]
        ends = flags[:, TERMINATED].flatten(), flags[:, TRUNCATED].flatten()
        return _nest(self._observations, rows), rewards.flatten(), *ends, each

    def _check_given(self, batch: list[Any]) -> None:
        for row, action in enumerate(batch):
            if action is None:
                env, place = divmod(row, len(self.agents))
                raise ValueError(f"env {env} has no action for agent {self.agents[place]!r}")

    def _of_one_env(self) -> tuple[Mapping[Any, Space], Space]:
        count = len(self.agents)
        observations = batch_space(self.observation_space, count)
        return {"rows": observations}, batch_space(self.action_space, count)

    def _infos_of(self, info: dict[Any, Any]) -> Infos:
        """Returns each agent's info, on top of a copy of the entries that belong to no agent."""
        each = super()._infos_of(info)
        return [copy.deepcopy(info[None]) | own for own in each] if None in info else each

    def _cut_short(self, last: dict[Any, Any]) -> dict[Any, Any]:
        alive, flags = last[None][1][ALIVE], np.zeros_like(last[None][1])
        flags[TERMINATED], flags[TRUNCATED], flags[PRESENT] = ~alive, alive, True
        return {**last, None: (np.zeros(len(alive)), flags)}

    def _observations_of(self, observation: Any) -> list[Any]:
        tree = self._observations
        return [_nest(tree, row) for row in zip(*tree.flatten(observation["rows"]), strict=True)]


def _nest(tree: SpaceTree, leaves: Any) -> Any:
    return leaves[0] if tree.root.children is None else tree.nest(leaves)


def _by_agent(description: Any) -> tuple[dict[Any, Space], dict[Any, Space]]:
    return description.observation_space.spaces, description.action_space.spaces


def _check_alike(env: int, found: tuple[Any, Any], expected: tuple[Any, Any]) -> None:
    for place, (agent, wanted) in enumerate(zip_longest(found[0], expected[0])):
        if agent != wanted:
            own, first = ("no agent" if a is None else f"agent {a!r}" for a in (agent, wanted))
            raise ValueError(
                f"env {env} has {own} at possible_agents[{place}], where env 0 has {first}"
            )
        for what, ours, theirs in zip(("observation", "action"), found, expected, strict=True):
            if ours[agent] != theirs[agent]:
                raise ValueError(
                    f"env {env}, agent {agent!r}: {what} space {ours[agent]} differs from "
                    f"env 0's {theirs[agent]}"
                )
