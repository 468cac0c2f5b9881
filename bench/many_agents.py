"""The comparisons of the PettingZoo fronts."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from subjects import batches, plain_loops
from suites import ENVS, Options, Results
from workloads import EPISODE, floats

from shmvec.diagnostics.timing import Subject, repeating, stepping
from shmvec.integrations.pettingzoo import AgentVectorEnv, ParallelVectorEnv
from shmvec.system.resources import usable_cpus


def near_free(count: int) -> Any:
    from pettingzoo import ParallelEnv

    class NearFree(ParallelEnv):
        """Builds its five dicts anew in each step, from observations drawn beforehand."""

        def __init__(self) -> None:
            self.metadata, self.render_mode = {}, None
            self.possible_agents = [f"agent_{index}" for index in range(count)]
            self._spaces = floats(), gymnasium.spaces.Discrete(5)
            self._seen = {agent: self._spaces[0].sample() for agent in self.possible_agents}

        def observation_space(self, agent: str) -> gymnasium.Space:
            return self._spaces[0]

        def action_space(self, agent: str) -> gymnasium.Space:
            return self._spaces[1]

        def reset(self, seed: Any = None, options: Any = None) -> Any:
            self.agents, self._steps = self.possible_agents.copy(), 0
            return self._seen.copy(), {agent: {} for agent in self.agents}

        def step(self, actions: Any) -> Any:
            self._steps += 1
            agents, over = self.agents, self._steps == EPISODE
            self.agents = [] if over else agents
            rewards, flags = dict.fromkeys(agents, 1.0), dict.fromkeys(agents, False)
            infos = {agent: {} for agent in agents}
            return self._seen.copy(), rewards, flags, dict.fromkeys(agents, over), infos

    return NearFree()


def simple_spread() -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


class Looped:
    """A ParallelEnv as `plain_loops` steps it."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._env = env = make()
        self.reset = env.reset
        self.action_space = gymnasium.spaces.Dict(
            {agent: env.action_space(agent) for agent in env.possible_agents}
        )

    def step(self, actions: Any) -> Any:
        self._env.step(actions)
        return None, 0, not self._env.agents, False, None


def by_agent(envs: ParallelVectorEnv) -> Subject:
    envs.reset(seed=0)
    agents = envs.possible_agents
    actions = [{agent: envs.action_space(agent).sample() for agent in agents} for _ in range(7)]
    draw = itertools.cycle(actions).__next__
    return repeating(lambda: envs.step(draw()), envs.num_envs)


def by_row(envs: AgentVectorEnv) -> Subject:
    rows = stepping(envs)
    return lambda seconds: rows(seconds) / len(envs.possible_agents)


def other_rows(envs: Any) -> Subject:
    envs.reset()
    draw = batches(envs.action_space, envs.num_envs)
    return repeating(lambda: envs.step(draw()), ENVS)


def agents(options: Options) -> Results:
    """Env steps per second."""
    import supersuit

    from shmvec.integrations.sb3 import AgentVecEnv

    results, cpus = {}, usable_cpus()
    for name, make in {
        "8 near-free": partial(near_free, 8),
        "simple_spread": simple_spread,
    }.items():
        with ExitStack() as stack:
            subjects = {
                front.__name__: subject(
                    stack.enter_context(closing(front([make] * ENVS, num_workers="auto")))
                )
                for front, subject in {
                    ParallelVectorEnv: by_agent,
                    AgentVectorEnv: by_row,
                    AgentVecEnv: other_rows,
                }.items()
            }
            for workers in (0, cpus):
                one = supersuit.pettingzoo_env_to_vec_env_v1(make())
                theirs = supersuit.concat_vec_envs_v1(one, ENVS, workers, base_class="gymnasium")
                subjects[f"SuperSuit, {workers} workers"] = other_rows(
                    stack.enter_context(closing(theirs))
                )
            shares = np.array_split([partial(Looped, make)] * ENVS, min(cpus, ENVS))
            subjects["ceiling"] = stack.enter_context(plain_loops(list(map(list, shares)), False))
            results[name] = options.measure(subjects)
    return results


def crowds(options: Options) -> Results:
    """Nanoseconds for each agent's step, as the number of near-free agents grows."""
    results: Results = {}
    with ExitStack() as stack:
        subjects = {}
        for count in (8, 80, 800):
            env_fns = [partial(near_free, count)] * ENVS
            for front, subject in {ParallelVectorEnv: by_agent, AgentVectorEnv: by_row}.items():
                envs = stack.enter_context(front(env_fns, num_workers="auto"))
                subjects[count, front.__name__] = subject(envs)
        for (count, name), rate in options.measure(subjects).items():
            results.setdefault(f"{count} agents", {})[name] = 1e9 / rate / count
    return results
