"""AgentVectorEnv: a Gymnasium vector env with a row for each agent."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from shmvec.engine import Batch
from shmvec.fronts import conventions
from shmvec.integrations.pettingzoo.adapters import RowsEnv
from shmvec.integrations.pettingzoo.front import AgentFront
from shmvec.integrations.pettingzoo.roster import RowRoster
from shmvec.native.infos import merge_dicts


class AgentVectorEnv(AgentFront[RowRoster], VectorEnv):  # type: ignore[misc]
    """A Gymnasium vector env of PettingZoo envs, with one row for each agent, for a shared policy.

    Agent a of env e has the row `e * len(possible_agents) + a`, and `num_envs` counts the rows.
    Seeds, `call`, `get_attr`, `set_attr`, `apply`, `render` and `state` go by env, not by row.

    An agent that leaves gets its last observation and reward. After that, and before it joins, it
    observes zeros, earns nothing and has its actions dropped. All rows of an env end together. An
    agent that takes part in the last step has that step's flags. Any other is terminated, so that
    no value is bootstrapped from its zeros. An info that belongs to no agent goes to each row.

    The options and errors are `ParallelVectorEnv`'s. All agents need equal spaces, made of arrays,
    which may be in Dicts and Tuples.
    """

    _adapter = RowsEnv
    _roster_type = RowRoster

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resets the envs, and returns observations and infos. Env i gets the seed `seed + i`.

        `options` go to every env, except for "reset_mask": a bool array of whole envs' rows.
        """
        if isinstance(options, dict) and "reset_mask" in options:
            mask = conventions.split_reset_mask(options, self.num_envs)[0]
            mask = mask.reshape(self._roster.envs, -1)
            for env in np.flatnonzero(mask.any(1) != mask.all(1)):
                agent = self.possible_agents[mask[env].argmin()]
                raise ValueError(f"reset_mask selects rows of env {env}, but not agent {agent!r}")
            options = {**options, "reset_mask": mask[:, 0]}
        self._send_resets(seed, options)
        observations, *_, infos = self._by_row(self._batch())
        return observations, infos

    def step(self, actions: Any) -> Batch:
        """Gives each live agent its row of `actions`.

        Returns observations, rewards, terminations, truncations and infos.
        """
        self._engine.step(self._roster.actions_by_env(actions))
        return self._by_row(self._batch())

    def _describe(self) -> None:
        self.num_envs = self._roster.rows
        self.single_observation_space = self._roster.observation_space
        self.single_action_space = self._roster.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def _by_row(self, by_env: Any) -> Batch:
        count = len(self.possible_agents)
        self._restarts = {
            env * count + place: restart
            for env, restart in by_env[5].items()
            for place in range(count)
        }
        batch = self._roster.batch_by_row(by_env)
        return *batch[:4], merge_dicts(batch[4]) if batch[4] else {}
