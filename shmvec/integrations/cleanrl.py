"""Infos as Gymnasium 0.29 gave them, which is what CleanRL's scripts read."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

__all__ = ["LegacyInfos"]


class LegacyInfos(VectorWrapper):
    """Wraps a vector env with same-step autoreset, and gives its infos in Gymnasium 0.29's format.

    `final_obs` becomes `final_observation`, and `final_info` becomes one dict for each env.
    """

    def __init__(self, env: VectorEnv) -> None:
        if env.metadata.get("autoreset_mode") != AutoresetMode.SAME_STEP:
            raise ValueError('LegacyInfos needs a vector env with autoreset_mode="SameStep"')
        super().__init__(env)

    def step(self, actions: Any) -> Any:
        """Steps the vector env, and returns its result with the infos in the old format."""
        *result, infos = self.env.step(actions)
        if "final_obs" in infos:
            infos["final_observation"] = infos.pop("final_obs")
            infos["_final_observation"] = infos.pop("_final_obs")
            finals = np.full(self.num_envs, None, object)
            for env in np.flatnonzero(infos["_final_info"]).tolist():
                finals[env] = _row(infos["final_info"], env)
            infos["final_info"] = finals
        return *result, infos


def _row(infos: dict[Any, Any], env: int) -> dict[Any, Any]:
    return {
        key: _row(column, env) if isinstance(column, dict) else column[env]
        for key, column in infos.items()
        if f"_{key}" in infos and infos[f"_{key}"][env]
    }
