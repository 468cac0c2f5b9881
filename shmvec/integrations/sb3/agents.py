"""AgentVecEnv: Stable-Baselines3's VecEnv with a row for each agent of PettingZoo envs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from shmvec.engine import Batch, Call, Description, Reset
from shmvec.fronts import conventions
from shmvec.integrations.pettingzoo.adapters import factories
from shmvec.integrations.pettingzoo.roster import RowRoster
from shmvec.integrations.sb3.vec_env import ShmVecEnv


class AgentVecEnv(ShmVecEnv):
    """Steps PettingZoo ParallelEnvs for one shared policy. `num_envs` counts the rows.

    Rows and errors are as in AgentVectorEnv, and the arguments are ShmVecEnv's. `indices` name
    rows: a call runs once in each env, and its rows share the result. An env gets the options of
    its first row.
    """

    _adapted = True

    def step_async(self, actions: np.ndarray) -> None:
        """Starts a step of each env, with its live agents' rows of `actions`."""
        super().step_async(self._roster.actions_by_env(actions))

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Gives env i the seed `seed + i` at the next reset. Returns the seed of each row's env."""
        seeds = super().seed(seed)
        return [seeds[row // len(self.possible_agents)] for row in range(self.num_envs)]

    def get_images(self) -> Sequence[np.ndarray | None]:
        """One frame for each env, not for each row."""
        return super().get_images()[:: len(self.possible_agents)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Sets the attribute where `get_attr` finds it, and again after a restart."""
        self._call(indices, Call(attr_name, conventions.set_attr, (attr_name, value), attr_name))

    def _factories(self, env_fns: Sequence[Callable[[], Any]]) -> list[Callable[[], Any]]:
        return factories(env_fns, rows=True)

    def _attach(self, descriptions: list[Description]) -> tuple[int, Space, Space]:
        self._roster = roster = RowRoster(descriptions)
        self.possible_agents = list(roster.agents)
        roster.attach(self._engine, AutoresetMode.SAME_STEP)
        return roster.rows, roster.observation_space, roster.action_space

    def _resets(self, options: list[dict[str, Any]]) -> dict[int, Reset]:
        return super()._resets(options[:: len(self.possible_agents)])

    def _take(self) -> Batch:
        observations, *_, infos = self._engine.take()
        batch = self._roster.batch_by_row(observations, infos)
        return *batch[:4], batch[4] or [{} for _ in range(self._roster.rows)]

    def _call(self, indices: Any, call: Call) -> list[Any]:
        envs = [row // len(self.possible_agents) for row in self._rows(indices)]
        results = self._engine.call_and_take(dict.fromkeys(envs, call))
        return [results[env] for env in envs]
