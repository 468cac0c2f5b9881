"""One env where it lives: building it, and replacing it after a failure."""

import contextlib
import gc
import inspect
import pickle
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shmvec.native.agents import AgentDicts
from shmvec.native.control_block import Phase
from shmvec.native.worker_loop import EnvHolder, Output
from shmvec.processes.snapshot import SentCopy
from shmvec.system.segment import Segment
from shmvec.worker.config import EnvFn
from shmvec.worker.monitors import monitor_files_continued


@dataclass
class Recipe:
    """How to build an env."""

    factory: SentCopy | None  # None if the worker has inherited it
    replays: Sequence[bytes] = ()  # calls that persist: a function and its arguments each
    again: bool = False  # the env takes the place of one that has failed


@dataclass
class LostEpisode:
    """What a failure has cut short."""

    cause: str
    observation: Any  # the last good one
    seed: int | None  # for the next reset, unless that brings its own
    report_in_reset: bool  # under SAME_STEP, the reset's info is the one that the user sees


class HostedEnv(EnvHolder):
    def __init__(
        self,
        index: int,
        env_fn: EnvFn | None,
        slots: Segment,
        output: Output,
        owners: dict[int, int],
    ) -> None:
        """`owners` is the worker's, and has the index of each unwrapped env by its id."""
        self.index = index
        self.slots = slots
        self.output = output
        self._env_fn = env_fn
        self._recipe = Recipe(None)
        self._owners = owners
        self._innermost: Any = None

    def discard(self, recipe: Recipe) -> None:
        """Has the env built anew when it is next needed."""
        self._recipe = recipe
        phase = self.enter(Phase.BUILDING)
        self.close()  # it is being replaced because it is broken, so it may well complain
        self.let_go()
        if recipe.again:  # the old env's finalizers could destroy what the new one makes, in OpenGL
            gc.collect()
        self.enter(phase)

    def built(self) -> Any:
        """The env, which is built if need be."""
        if self.env is None:
            phase = self.enter(Phase.BUILDING)
            sent = self._recipe.factory
            env_fn: Any = sent.load() if sent else self._env_fn
            with monitor_files_continued() if self._recipe.again else contextlib.nullcontext():
                env = refuse_agents(env_fn())
            if not all(hasattr(env, name) for name in ("observation_space", "reset", "step")):
                raise TypeError(f"the factory returned a {type(env).__name__}, not an env")
            self._check_unshared(innermost := getattr(env, "unwrapped", env))
            with contextlib.ExitStack() as on_error:
                on_error.callback(_close, self.index, env)
                for function, arguments in map(pickle.loads, self._recipe.replays):
                    function(env, *arguments)
                on_error.pop_all()
            self._owners[id(innermost)], self._innermost = self.index, innermost
            self.renderer = _mujoco_renderer(innermost)
            self.env = env  # last, so that Ctrl-C leaves no env that is half set up
            self.enter(phase)
        return self.env

    def _check_unshared(self, innermost: Any) -> None:
        if (other := self._owners.get(id(innermost), self.index)) != self.index:
            raise ValueError(
                f"env {other} and env {self.index} are the same {type(innermost).__name__}, and "
                "they share a process. Each factory must make an instance of its own"
            )

    def lose_episode(self, lost: LostEpisode) -> None:
        if lost.seed is None and isinstance(self.target, _AfterFailure):
            lost.seed = self.target.lost.seed  # no reset has used it yet
        self.target = _AfterFailure(self, lost)
        self.observation = lost.observation

    def close(self) -> str | None:
        """Closes the env if nobody has yet. Returns what went wrong, if anything."""
        env, self.env = self.env, None
        return None if env is None else _close(self.index, env)

    def let_go(self) -> None:
        """Of an env that has been closed."""
        if self.env is None:
            self._owners.pop(id(self._innermost), None)
            self.target = self.observation = self.renderer = self._innermost = None


def refuse_agents(env: Any) -> Any:
    """Returns `env`, unless it is PettingZoo's, whose spaces are methods."""
    if inspect.ismethod(getattr(env, "observation_space", None)):
        raise TypeError(
            f"a {type(env).__name__} has spaces for each agent, so it needs ParallelVectorEnv or "
            "AgentVectorEnv of shmvec.integrations.pettingzoo, or sb3's AgentVecEnv"
        )
    return env


def _mujoco_renderer(env: Any) -> Any:
    """Gymnasium's, if the env has one."""
    module = sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering")
    renderer = module and getattr(env, "mujoco_renderer", None)
    return renderer if module and isinstance(renderer, module.MujocoRenderer) else None


def _close(index: int, env: Any) -> str | None:
    try:
        env.close()
    except (Exception, SystemExit):
        return f"env {index} raised in close():\n{traceback.format_exc()}"
    return None


class _AfterFailure:
    """Is stepped in the env's place until the next reset, so the env never sees the failed step.

    It ends the lost episode, and the usual autoreset does the rest.
    """

    def __init__(self, hosted: HostedEnv, lost: LostEpisode) -> None:
        self._hosted = hosted
        self.lost = lost
        self._news = {"restarted": True, "restart_cause": lost.cause}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        news = self._news
        if not self.lost.report_in_reset:
            self._news = {}
        env, last = self._hosted.env, self.lost.observation
        last = env.cut_short(last) if isinstance(env, AgentDicts) else last
        return last, self._hosted.output.no_reward, False, True, news

    def reset(self, *, seed: int | None = None, **more: Any) -> tuple[Any, dict[str, Any]]:
        env = self._hosted.built()
        observation, info = env.reset(seed=self.lost.seed if seed is None else seed, **more)
        self._hosted.target = env
        return observation, {**info, **self._news}
