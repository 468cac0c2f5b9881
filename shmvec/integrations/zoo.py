"""`python -m shmvec.integrations.zoo`: RL Baselines3 Zoo's `train`, on shmvec.

It takes the arguments of `python -m rl_zoo3.train`. Every algorithm but ARS gets a `ShmVecEnv`.
PPO, A2C and TRPO collect as `RolloutMixin` describes, and Atari games get the compiled
`AtariWrapper`. What it saves is the Zoo's own, so `rl_zoo3.enjoy` needs no shmvec.

Envs share processes where `shmvec.make_vec` would let them, unless you pass `--vec-env subproc`.
"""

from typing import Any

import gymnasium

from shmvec.errors import needs_extra
from shmvec.fronts.sharing import default_workers

with needs_extra("zoo"):
    import rl_zoo3.train
    import sb3_contrib
    from rl_zoo3.exp_manager import ExperimentManager
    from stable_baselines3.common import atari_wrappers

from shmvec.integrations.sb3 import A2C, PPO, AtariWrapper, RolloutMixin, ShmVecEnv


class TRPO(RolloutMixin, sb3_contrib.TRPO):
    """sb3-contrib's `TRPO`, with the same arguments, that collects as `RolloutMixin` says."""


class _Experiments(ExperimentManager):
    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> Any:
        if self.algo == "ars":  # it starts processes of its own, and pickles all envs for them
            return super().create_envs(n_envs, eval_env, no_log)
        spec = gymnasium.spec(self.env_name.gym_id)
        kwargs = self.eval_env_kwargs if eval_env else self.env_kwargs
        may_share = self.args.vec_env != "subproc" and self.env_wrapper is None
        self.vec_env_class: Any = ShmVecEnv
        self.vec_env_kwargs = {"num_workers": default_workers(spec, kwargs) if may_share else None}
        return super().create_envs(n_envs, eval_env, no_log)


def main() -> None:
    """Runs the Zoo's `train` on `sys.argv`. The Zoo stays switched to shmvec in this process."""
    vars(rl_zoo3.train)["ExperimentManager"] = _Experiments
    rl_zoo3.ALGOS.update(ppo=PPO, a2c=A2C, trpo=TRPO)
    vars(atari_wrappers)["AtariWrapper"] = AtariWrapper  # the Zoo's settings name the original
    rl_zoo3.train.train()


if __name__ == "__main__":
    main()
