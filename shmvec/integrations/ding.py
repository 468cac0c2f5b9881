"""Importing this registers EnvManager as DI-engine's manager type "shmvec"."""

import math
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, ClassVar

import gymnasium
from gymnasium import spaces

from shmvec.errors import needs_extra
from shmvec.fronts.manager import EnvManager
from shmvec.spaces.tree import Part, SpaceTree, Subspaces

with needs_extra("ding"):
    import gym
    from ding.envs import BaseEnvTimestep
    from ding.envs.env_manager.base_env_manager import BaseEnvManager, EnvState
    from ding.utils import ENV_MANAGER_REGISTRY, render

__all__ = ["ShmvecEnvManager"]

# EnvManager's keyword options and their defaults. DI-engine's own managers wait for infinity.
_OPTIONS = {**(EnvManager.__init__.__kwdefaults__ or {}), "wait_num": math.inf}


@ENV_MANAGER_REGISTRY.register("shmvec")
class ShmvecEnvManager(BaseEnvManager):
    """Its config holds EnvManager's options. Those of other manager types are ignored."""

    config: ClassVar[dict[str, Any]] = _OPTIONS

    def __init__(self, env_fn: list[Callable[[], Any]], cfg: Any = None) -> None:
        config = self.default_config()
        config.update(cfg or {})
        config.max_retry = max(config.max_retry, 1)
        super().__init__(env_fn, config)
        self._env_dynamic_seed = None
        self._reset_param: dict[int, Any] = {}
        space = _converted(self._observation_space)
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
        return list(self.ready_obs)

    @property
    def ready_imgs(self) -> dict[int, Any]:
        return {env: self._manager.call(env, "image") for env in self.ready_obs}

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
        """An attribute of each env."""
        if "_env_ref" not in vars(self) or not hasattr(self._env_ref, key):
            raise AttributeError(f"neither the manager nor its envs have an attribute {key!r}")
        if isinstance(getattr(self._env_ref, key), MethodType):
            raise RuntimeError(f"{key!r} is a method of the envs, and only attributes can be read")
        return [self._manager.call(env, "attribute", key) for env in range(self.env_num)]

    def close(self) -> None:
        self._closed = True
        self._manager.close()


class _Adapted(gymnasium.Env):
    """One of DI-engine's envs. Its reward, done and info pass through unchanged, in the info."""

    action_space: gymnasium.Space = spaces.Sequence(spaces.Discrete(1))  # that is, unchecked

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

    def image(self) -> Any:
        return render(self._env, "rgb_array")

    def attribute(self, name: str) -> Any:
        return getattr(self._env, name)

    def forward(self, name: str, *arguments: Any) -> Any:
        return getattr(self._env, name)(*arguments)

    def close(self) -> None:
        self._env.close()


def _converted(space: Any) -> gymnasium.Space:
    return SpaceTree(space, "observation", _in_gym_containers).fold(_converted_part)


def _in_gym_containers(part: Part) -> Subspaces | None:
    if isinstance(part.space, gym.spaces.Dict):
        return part.space.spaces.items()
    return enumerate(part.space.spaces) if isinstance(part.space, gym.spaces.Tuple) else None


def _converted_part(part: Part, children: dict[Any, gymnasium.Space]) -> gymnasium.Space:
    space = part.space
    if isinstance(space, gymnasium.Space):
        return space
    if isinstance(space, gym.spaces.Dict):
        return spaces.Dict(list(children.items()))
    if isinstance(space, gym.spaces.Tuple):
        return spaces.Tuple(children.values())
    if isinstance(space, gym.spaces.Box):
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if isinstance(space, gym.spaces.Discrete):
        return spaces.Discrete(space.n, start=space.start)
    if isinstance(space, gym.spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if isinstance(space, gym.spaces.MultiBinary):
        return spaces.MultiBinary(space.n)
    return spaces.Sequence(spaces.Discrete(1))  # any space without a fixed size: it is pickled
