"""Importing this registers EnvManager as DI-engine's manager types "shmvec" and "shmvec_v2"."""

import math
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, ClassVar

import gymnasium

from shmvec.errors import needs_extra
from shmvec.fronts.manager import EnvManager
from shmvec.spaces.inference import ANYTHING, from_gym

with needs_extra("ding"):
    import treetensor.numpy as tnp
    from ding.envs import BaseEnvTimestep
    from ding.envs.env_manager.base_env_manager import BaseEnvManager, BaseEnvManagerV2, EnvState
    from ding.utils import ENV_MANAGER_REGISTRY, make_key_as_identifier, remove_illegal_item, render

__all__ = ["ShmvecEnvManager", "ShmvecEnvManagerV2"]

# EnvManager's keyword options and their defaults. DI-engine's own managers wait for infinity.
_OPTIONS = {**(EnvManager.__init__.__kwdefaults__ or {}), "wait_num": math.inf}


@ENV_MANAGER_REGISTRY.register("shmvec")
class ShmvecEnvManager(BaseEnvManager):
    """DI-engine's manager type "shmvec", in place of "subprocess". Its methods are DI-engine's.

    Its config takes `EnvManager`'s options and `shared_memory`, and ignores others, including
    `reset_inplace`. With `shared_memory=False`, observations need not fit their space. Rewards and
    infos pass through as the env gives them, and actions are not checked. A step that fails with
    attempts left is reported as abnormal.
    """

    config: ClassVar[dict[str, Any]] = {**_OPTIONS, "shared_memory": True}

    def __init__(self, env_fn: list[Callable[[], Any]], cfg: Any = None) -> None:
        config = self.default_config()
        config.update(cfg or {})
        config.max_retry = max(config.max_retry, 1)
        super().__init__(env_fn, config)
        self._env_dynamic_seed = None
        self._reset_param: dict[int, Any] = {}
        space = from_gym(self._observation_space, ANYTHING) if config.shared_memory else ANYTHING
        self._manager = EnvManager(
            [partial(_Adapted, make, space) for make in env_fn],
            **{name: config[name] for name in _OPTIONS},
        )

    @property
    def _env_states(self) -> dict[int, Any]:
        if self._closed:
            return dict.fromkeys(range(self.env_num), EnvState.VOID)
        return {env: EnvState[state.name] for env, state in self._manager.env_states.items()}

    @_env_states.setter
    def _env_states(self, states: Any) -> None:
        """The base class keeps these itself. Here they are derived."""

    @property
    def ready_obs(self) -> dict[int, Any]:
        return self._manager.ready_obs

    @property
    def ready_obs_id(self) -> list[int]:
        return list(self._manager.ready_obs)

    @property
    def ready_imgs(self) -> dict[int, Any]:
        return {env: self._manager.call(env, "image") for env in self._manager.ready_obs}

    def launch(self, reset_param: dict[int, Any] | None = None) -> None:
        self._reset_param = dict.fromkeys(range(self.env_num)) | (reset_param or {})
        self._manager.launch(self._reset_keywords(self._reset_param))
        self._closed = False

    def reset(self, reset_param: dict[int, Any] | None = None) -> None:
        self._reset_param |= reset_param or {}
        self._manager.reset(self._reset_keywords(reset_param or self._reset_param))

    def _reset_keywords(self, params: dict[int, Any]) -> dict[int, dict[str, Any]]:
        keywords = {}
        for env, param in params.items():
            replay = self._env_replay_path[env] if self._env_replay_path else None
            options = {"param": param or {}, "dynamic": self._env_dynamic_seed, "replay": replay}
            keywords[env] = {"seed": self._env_seed[env], "options": options}
            self._env_seed[env] = None
        return keywords

    def seed(self, seed: Any, dynamic_seed: bool | None = None) -> None:
        super().seed(list(seed) if isinstance(seed, list) else seed, dynamic_seed)

    def step(self, actions: dict[int, Any]) -> dict[int, Any]:
        timesteps = self._manager.step(actions)
        if self._cfg.wait_num < self.env_num:  # collectors count on an observation being ready
            while not self._manager.ready_obs and (later := self._manager.step({})):
                timesteps |= later
        return {
            env: BaseEnvTimestep(timestep.obs, *timestep.info["result"])
            if "result" in timestep.info
            else BaseEnvTimestep(timestep.obs, None, True, {**timestep.info, "abnormal": True})
            for env, timestep in timesteps.items()
        }

    def enable_save_figure(self, env_id: int, figure_path: str) -> None:
        self._manager.call(env_id, "forward", "enable_save_figure", figure_path)

    def reward_shaping(self, env_id: int, transitions: list[Any]) -> Any:
        return self._manager.call(env_id, "forward", "reward_shaping", transitions)

    def __getattr__(self, key: str) -> Any:
        """Returns a list with this attribute of each env."""
        if "_env_ref" not in vars(self) or not hasattr(self._env_ref, key):
            raise AttributeError(f"neither the manager nor its envs have an attribute {key!r}")
        if isinstance(getattr(self._env_ref, key), MethodType):
            raise RuntimeError(f"{key!r} is a method of the envs, and only attributes can be read")
        return [self._manager.call(env, "attribute", key) for env in range(self.env_num)]

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        self._closed = True
        self._manager.close(timeout, terminate)


@ENV_MANAGER_REGISTRY.register("shmvec_v2")
class ShmvecEnvManagerV2(ShmvecEnvManager, BaseEnvManagerV2):
    """The manager type "shmvec_v2", in place of "subprocess_v2" in DI-engine's task pipeline.

    Observations come stacked, and actions and timesteps are sequences.
    """

    _offered: list[int] | None = None  # the envs of the last ready_obs; more may be ready by step()

    @property
    def ready_obs(self) -> Any:
        """The observations of the envs that await an action, stacked."""
        ready = self._manager.ready_obs
        self._offered = list(ready)
        return tnp.stack([tnp.array(obs) for obs in ready.values()])

    @property
    def ready_obs_id(self) -> list[int]:
        """The envs of the last `ready_obs`."""
        return super().ready_obs_id if self._offered is None else self._offered

    def step(self, actions: Any) -> Any:
        """Takes an action for each row of `ready_obs`. Each timestep has its `env_id`."""
        if isinstance(actions, tnp.ndarray):
            actions = [row.squeeze(0) for row in tnp.split(actions, actions.shape[0])]
        envs, self._offered = self.ready_obs_id, None
        timesteps = super().step(dict(zip(envs, actions, strict=True)))
        return [
            tnp.array({**step._asdict(), "info": _as_attributes(step.info), "env_id": env})
            for env, step in timesteps.items()
        ]

    def reset(self, reset_param: dict[int, Any] | None = None) -> None:
        """Resets the envs in `reset_param`, or all."""
        self._offered = None
        super().reset(reset_param)


def _as_attributes(info: dict[str, Any]) -> Any:
    return remove_illegal_item(make_key_as_identifier(info))


class _Adapted(gymnasium.Env):
    """Makes a Gymnasium env of DI-engine's, whose reward, done and info travel in the info."""

    action_space: gymnasium.Space = ANYTHING

    def __init__(self, make: Callable[[], Any], observation_space: gymnasium.Space) -> None:
        self.observation_space = observation_space
        self._env = make()
        self._replay = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options["replay"] != self._replay:
            self._replay = options["replay"]
            self._env.enable_save_replay(self._replay)
        if seed is not None:
            self._env.seed(seed, *([] if options["dynamic"] is None else [options["dynamic"]]))
        return self._env.reset(**options["param"]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, done, info = self._env.step(action)
        infos = info if isinstance(info, list | tuple) else [info]
        abnormal = any(each.get("abnormal", False) for each in infos)
        return observation, 0.0, done, False, {"result": (reward, done, info), "abnormal": abnormal}

    @property
    def unwrapped(self) -> Any:
        return self._env

    def image(self) -> Any:
        return render(self._env, "rgb_array")

    def attribute(self, name: str) -> Any:
        return getattr(self._env, name)

    def forward(self, name: str, *arguments: Any) -> Any:
        return getattr(self._env, name)(*arguments)

    def close(self) -> None:
        self._env.close()
