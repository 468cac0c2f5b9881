"""AgentVecEnv: Stable-Baselines3's VecEnv with a row for each agent of PettingZoo envs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import MultiBinary, flatdim
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from shmvec.diagnostics.comparing import difference
from shmvec.engine import Batch, Call, Description, Reset, Setup
from shmvec.fronts import conventions
from shmvec.fronts.front import Front
from shmvec.integrations.pettingzoo.adapters import RowsEnv
from shmvec.integrations.pettingzoo.roster import RowRoster
from shmvec.integrations.sb3.vec_env import ShmVecEnv


class AgentVecEnv(ShmVecEnv):
    """A Stable-Baselines3 `VecEnv` of PettingZoo envs, with one row for each agent.

    The rows and errors are `AgentVectorEnv`'s, and the arguments are `ShmVecEnv`'s. Unlike
    SuperSuit it sets "TimeLimit.truncated", so Stable-Baselines3 bootstraps at a time limit.

    `indices` name rows. A call runs once in each env, and that env's rows share the result;
    `env_method` has one exception. All rows of an env must be given the same reset options.
    """

    _adapter = RowsEnv

    def step_async(self, actions: np.ndarray) -> None:
        """Starts a step of each env, with its live agents' rows of `actions`."""
        super().step_async(self._roster.actions_by_env(actions))

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Gives env i the seed `seed + i` at the next reset. Returns the seed of each row's env."""
        seeds = super().seed(seed)
        return [seeds[row // len(self.possible_agents)] for row in range(self.num_envs)]

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Returns one frame for each env, not for each row."""
        return super().get_images()[:: len(self.possible_agents)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Sets the attribute where `get_attr` finds it, and again after a restart."""
        self._call(indices, Call(attr_name, conventions.set_attr, (attr_name, value), attr_name))

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        """Calls a method once in each env, and returns its result for each of the env's rows.

        "action_masks", which MaskablePPO calls, may return a dict by agent, or a mask for each of
        `possible_agents`. Each row then gets its own, and an agent without one may do anything.
        """
        results = super().env_method(method_name, *method_args, indices=indices, **method_kwargs)
        if method_name != "action_masks":
            return results
        return list(map(self._own_mask, self._rows(indices), results))

    def _own_mask(self, row: int, masks: Any) -> np.ndarray:
        agents, space = self.possible_agents, self.action_space
        env, place = divmod(row, len(agents))
        # MaskablePPO has two entries for each bit of a MultiBinary.
        size = flatdim(space) * (2 if isinstance(space, MultiBinary) else 1)
        if isinstance(masks, Mapping):
            own = masks.get(agents[place])
            return np.ones(size, bool) if own is None else np.asarray(own)
        masks = np.asarray(masks)
        if masks.shape == (size,):  # one for all agents
            return masks
        if masks.size != len(agents) * size:
            raise ValueError(
                f"env {env}: action_masks() has shape {masks.shape}, expected "
                f"{(len(agents), size)} or a dict by agent"
            )
        return masks.reshape(len(agents), size)[place]

    def _describe(self, descriptions: list[Description]) -> tuple[Setup, tuple[int, Space, Space]]:
        self._roster = roster = RowRoster(descriptions)
        self.possible_agents = list(roster.agents)
        shape = roster.rows, roster.observation_space, roster.action_space
        return roster.setup(AutoresetMode.SAME_STEP), shape

    def _resets(self, options: list[dict[str, Any]]) -> dict[int, Reset]:
        count, by_env = len(self.possible_agents), []
        for env in range(self._roster.envs):
            first, *others = [
                each for each in options[env * count : (env + 1) * count] if each
            ] or [{}]
            if any(difference(first, each, "options") for each in others):
                raise ValueError(f"the rows of env {env} have unlike options, and it resets once")
            by_env.append(first)
        return super()._resets(by_env)

    def _take(self) -> Batch:
        batch = self._roster.batch_by_row(self._engine.take())
        return *batch[:4], batch[4] or [{} for _ in range(self._roster.rows)]

    def _call(self, indices: Any, call: Call) -> list[Any]:
        envs = [row // len(self.possible_agents) for row in self._rows(indices)]
        distinct = list(dict.fromkeys(envs))
        results = dict(zip(distinct, Front._call(self, distinct, call), strict=True))
        return [results[env] for env in envs]
