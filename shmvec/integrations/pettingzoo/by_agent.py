"""ParallelVectorEnv: a dict of batches, with one for each agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from shmvec.integrations.pettingzoo.adapters import DictsEnv
from shmvec.integrations.pettingzoo.front import AgentFront
from shmvec.integrations.pettingzoo.roster import Roster
from shmvec.native.agents import by_agent
from shmvec.native.infos import merge_dicts

ByAgent = dict[Any, Any]


class ParallelVectorEnv(AgentFront[Roster]):
    """Steps PettingZoo `ParallelEnv`s. A result is a dict by agent, with a row for each env.

    It takes `env_fns` and `ShmVectorEnv`'s `autoreset_mode`, `context`, `num_workers`,
    `caller_steps`, timeouts and `max_restarts`. Each dict has all of `possible_agents`, and an
    agent's infos are merged as in Gymnasium, with a mask `_key` for each key. An episode ends when
    its env has no agents left, or terminates or truncates all that it has. A restart truncates the
    agents that were alive, and sets `infos[agent]["restarted"]` for all.

    Attributes:
        present: By agent, whether it has a result in each env after the last call. If not, its row
            is zeros and False, or None for a space such as Text.
        alive: By agent, whether it acts next in each env. An env gets only these agents' actions.

    When an env has no agents left:

    - With "NextStep", the next step resets it, and gives the new agents' observations with zero
      rewards.
    - With "SameStep", the rewards and flags are the old episode's, and the observations the new
      one's. `present` has the agents of either. `infos[agent]` has "final_obs" and "final_info".
    - With "Disabled", call `reset(options={"reset_mask": mask})`. The other envs repeat their rows.

    An info whose key is no agent, such as "common", comes back as `infos["common"]`; with
    "SameStep", an episode's last is in `infos["final_info"]`. Observations, rewards and flags under
    such keys are left out. A missing reward counts as 0, and a missing flag as False. Rewards are
    scalars.

    These are errors, which no restart hides: a turn-based env; envs whose `possible_agents` or
    spaces differ, even if only in order; a live agent outside `possible_agents`; a reward or flag
    for an unknown agent in place of a live one's; and a live agent without an action or an
    observation, including the step in which it leaves.
    """

    _adapter = DictsEnv
    _roster_type = Roster

    def single_observation_space(self, agent: Any) -> Space:
        """Returns the agent's observation space in one env."""
        return self._roster.observation_spaces[agent]

    def single_action_space(self, agent: Any) -> Space:
        """Returns the agent's action space in one env."""
        return self._roster.action_spaces[agent]

    def observation_space(self, agent: Any) -> Space:
        """Returns the space of the agent's batch of observations."""
        return self._observation_spaces[agent]

    def action_space(self, agent: Any) -> Space:
        """Returns the space of the agent's batch of actions."""
        return self._action_spaces[agent]

    def reset(
        self, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[ByAgent, ByAgent]:
        """Resets the envs, and returns observations and infos. Env i gets the seed `seed + i`.

        `options` go to every env, except for "reset_mask": a bool array of the envs to reset.
        """
        self._send_resets(seed, options)
        observations, *_, infos = self._by_agent(self._batch())
        return observations, infos

    def step(self, actions: Mapping[Any, Any]) -> tuple[ByAgent, ...]:
        """Gives each env its live agents' rows of `{agent: batch}`.

        Returns observations, rewards, terminations, truncations and infos. An agent that is alive
        in no env may be left out, and in a list, None may stand where the agent is not alive.
        """
        if (
            type(actions) is not dict
            or actions.keys() != self._action_spaces.keys()
            or list in map(type, actions.values())
        ):
            actions = self._completed(actions)
        self._engine.step(actions)
        return self._by_agent(self._batch())

    def _describe(self) -> None:
        roster, self.num_envs = self._roster, self._roster.envs
        self._observation_spaces, self._action_spaces = (
            {agent: batch_space(space, roster.envs) for agent, space in single.items()}
            for single in (roster.observation_spaces, roster.action_spaces)
        )
        self._fillers: ByAgent = {}
        self.present: ByAgent = {agent: np.zeros(roster.envs, bool) for agent in roster.agents}
        self.alive: ByAgent = {agent: np.zeros(roster.envs, bool) for agent in roster.agents}

    def _by_agent(self, batch: Any) -> tuple[ByAgent, ...]:
        agents, observations, infos = self._roster.agents, batch[0], batch[4]
        rewards, flags, each = self._roster.split(batch)
        terminations, truncations, self.present, self.alive = by_agent(agents, flags)
        merged: ByAgent = {agent: {} for agent in agents}
        for place, agent in enumerate(agents if each else ()):
            merged[agent] = merge_dicts(each[place :: len(agents)])
        if common := self._roster.common_infos(infos):
            merged = merge_dicts(common) | merged
        return observations, by_agent(agents, rewards)[0], terminations, truncations, merged

    def _completed(self, actions: Any) -> ByAgent:
        """The engine sends every agent's action, so those that no env will see are filled in."""
        if not isinstance(actions, Mapping):
            raise ValueError(f"actions must be a dict by agent, not a {type(actions).__name__}")
        for agent in actions.keys() - self._action_spaces.keys():
            raise ValueError(f"there are actions for agent {agent!r}, which no env has")
        return {agent: self._filled(agent, actions.get(agent)) for agent in self._roster.agents}

    def _filled(self, agent: Any, batch: Any) -> Any:
        space = self.single_action_space(agent)
        is_rows = type(batch) is list and not isinstance(space, spaces.Dict | spaces.Tuple)
        if not (batch is None or (is_rows and len(batch) == self.num_envs)):
            return batch
        for env in np.flatnonzero(self.alive[agent]):
            if batch is None or batch[env] is None:
                raise ValueError(f"env {env} has no action for live agent {agent!r}")
        if agent not in self._fillers:
            self._fillers[agent] = batch_space(space, self.num_envs).sample()
        if batch is None:
            return self._fillers[agent]
        spares = zip(batch, self._fillers[agent], strict=True)
        return [spare if action is None else action for action, spare in spares]
