"""Adapters that run in the worker, and present a ParallelEnv as one env with Dict spaces."""

import inspect
from collections import Counter
from functools import partial
from typing import Any

from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from shmvec.native.agents import AgentDicts, AgentRows
from shmvec.spaces.layout import BatchLayout
from shmvec.spaces.tree import ARRAY_SPACES, SpaceTree

_ABSENT = object()


class _AsGymnasium:
    """The members of a Gymnasium env that shmvec uses, besides `step` and `reset`."""

    env: Any

    def __init__(self, env: Any, index: int) -> None:
        agents = _checked_agents(env, index)
        self.observation_space = spaces.Dict([(a, env.observation_space(a)) for a in agents])
        self.action_space = spaces.Dict([(a, env.action_space(a)) for a in agents])
        self.metadata = getattr(env, "metadata", {})
        self.unwrapped = getattr(env, "unwrapped", env)
        self.render_mode = getattr(env, "render_mode", getattr(self.unwrapped, "render_mode", None))
        self._layout = BatchLayout(self.observation_space, 1, "observation", packed=True)

    def get_wrapper_attr(self, name: str) -> Any:
        return self.render_mode if name == "render_mode" else getattr(self._owner(name), name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        setattr(self._owner(name), name, value)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _owner(self, name: str) -> Any:
        """Returns the outermost wrapper that holds the attribute, since not all forward it."""
        layer, seen = self.env, set()
        while layer is not None and id(layer) not in seen:
            if inspect.getattr_static(layer, name, _ABSENT) is not _ABSENT:
                return layer
            seen.add(id(layer))
            inner = getattr(layer, "__dict__", {})
            layer = inner.get("aec_env", inner.get("env", self.unwrapped))
        return self.env


class DictsEnv(_AsGymnasium, AgentDicts):
    def __init__(self, env: Any, index: int) -> None:
        _AsGymnasium.__init__(self, env, index)
        AgentDicts.__init__(self, env, self._layout)


class RowsEnv(_AsGymnasium, AgentRows):
    def __init__(self, env: Any, index: int) -> None:
        _AsGymnasium.__init__(self, env, index)
        count = len(self.action_space.spaces)
        observations = _shared_space(self.observation_space, "observation", index)
        actions = batch_space(_shared_space(self.action_space, "action", index), count)
        rows = BatchLayout(observations, count, "observation")
        split = None if isinstance(actions, ARRAY_SPACES) else partial(iterate, actions)
        AgentRows.__init__(self, env, self._layout, rows, split)


def _checked_agents(env: Any, index: int) -> list[Any]:
    agents = list(getattr(env, "possible_agents", ()))
    if not agents:
        raise TypeError(
            f"env {index} is a {type(env).__name__} without possible_agents, not a ParallelEnv"
        )
    if hasattr(type(env), "agent_iter"):
        raise TypeError(
            f"env {index} is turn-based: its agents, from {agents[0]!r} on, act one at a time. Use "
            "its module's parallel_env(), or pettingzoo.utils.turn_based_aec_to_parallel"
        )
    for agent, times in Counter(agents).items():
        if agent is None or times > 1:
            problem = "cannot be an agent" if agent is None else "is named twice"
            raise ValueError(f"env {index}: {agent!r} in possible_agents {problem}")
    return agents


def _shared_space(by_agent: spaces.Dict, what: str, index: int) -> spaces.Space:
    (first, shared), *others = by_agent.spaces.items()
    for agent, space in others:
        if space is not shared and space != shared:
            raise ValueError(
                f"env {index}: one row per agent needs equal {what} spaces, but agent {first!r} "
                f"has {shared} and agent {agent!r} has {space}. Pad them, or use ParallelVectorEnv"
            )
    for leaf in SpaceTree(shared, what).leaves:
        if not isinstance(leaf.space, ARRAY_SPACES):
            raise TypeError(
                f"env {index}, agent {first!r}: one row per agent needs arrays, but {leaf.path} is "
                f"a {type(leaf.space).__name__}. Use ParallelVectorEnv"
            )
    return shared
