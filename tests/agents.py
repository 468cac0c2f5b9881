"""Multi-agent envs for the tests, and the plain loop that their vector envs are compared with."""

import copy

import numpy as np
from envs import FAULTS
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from pettingzoo import ParallelEnv

MASKED = spaces.Dict(observation=spaces.Box(1, 2, (3,)), action_mask=spaces.MultiBinary(4))
UNLIKE = {
    "zed": (MASKED, spaces.Discrete(4)),
    7: (spaces.Box(1, 255, (40, 40), np.uint8), spaces.Box(-1, 1, (2,))),
    ("team", 1): (spaces.Tuple([spaces.Discrete(3, start=1)]), spaces.Dict(go=spaces.Discrete(2))),
    "abe": (spaces.Box(1, 2, (), np.float64), spaces.MultiDiscrete([2, 3])),
}
ALIKE = dict.fromkeys(["c", "a", 5], (MASKED, spaces.Dict(go=spaces.Box(-1, 1, (2,)))))
PLAIN = dict.fromkeys("xyz", (spaces.Box(1, 2, (3,)), spaces.Discrete(4)))


class Crowd(ParallelEnv):
    """Agents join late, leave early and come back. Each reports the action that it got."""

    metadata = {"name": "crowd"}  # noqa: RUF012
    render_mode = "rgb_array"
    fault = None
    gain = 1

    def __init__(self, cast=UNLIKE, edit=None):
        """`edit(env, result)` may spoil the result of a step."""
        self.cast = {agent: copy.deepcopy(both) for agent, both in cast.items()}
        self.possible_agents = list(cast)
        self.edit = edit
        self.random = np.random.default_rng(0)

    def observation_space(self, agent):
        return self.cast[agent][0]

    def action_space(self, agent):
        return self.cast[agent][1]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.steps = 0
        first, *others = self.possible_agents
        self.agents = [a for a in others if self.random.random() < 0.6] or [first]
        infos = {agent: {"options": repr(options)} for agent in self.agents}
        return self.observe(self.agents), infos

    def step(self, actions):
        assert list(actions) == self.agents
        if self.fault:
            FAULTS[self.fault]()
        self.steps += 1
        joined = [
            a for a in self.possible_agents if a not in actions and self.random.random() < 0.1
        ]
        luck = {agent: self.random.random() for agent in joined + self.agents}
        terminations = {agent: each < 0.2 for agent, each in luck.items()}
        truncations = {agent: np.bool_(each > 0.85) for agent, each in luck.items()}
        self.agents = [a for a in luck if not (terminations[a] or truncations[a])]
        infos = {a: {"action": [actions.get(a)], "deep": {"luck": luck[a]}} for a in luck}
        rewards = {agent: self.gain * each for agent, each in luck.items()}
        result = self.observe(luck), rewards, terminations, truncations, infos
        if self.edit:
            self.edit(self, result)
        return result

    def observe(self, agents):
        for agent in agents:
            self.observation_space(agent).seed(int(self.random.integers(1 << 30)))
        return {agent: self.observation_space(agent).sample() for agent in agents}

    def state(self):
        return np.array([self.steps, len(self.agents)])

    def render(self):
        return np.full((2, 2, 3), self.steps, np.uint8)


def zeros(space):
    if isinstance(space, spaces.Dict):
        return {key: zeros(inner) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(zeros, space))
    return np.zeros(space.shape, space.dtype)


def stacked(space, rows):
    rows = [zeros(space) if row is None else row for row in rows]
    return concatenate(space, rows, create_empty_array(space, len(rows)))


def merged(infos):
    """As Gymnasium merges them."""
    vector, found = object.__new__(SyncVectorEnv), {}
    vector.num_envs = len(infos)
    for row, info in enumerate(infos):
        found = vector._add_info(found, info, row)
    return found


class Loop:
    """Steps the envs one by one. A result has, for each env, PettingZoo's five dicts."""

    def __init__(self, env_fns, mode, black_death=False):
        self.envs, self.mode = [make() for make in env_fns], mode
        self.first, self.agents = self.envs[0], self.envs[0].possible_agents
        self.black_death = black_death
        self.results = [None] * len(self.envs)

    def reset(self, seed=None, mask=None):
        for i, env in enumerate(self.envs):
            if mask is None or mask[i]:
                options = {} if mask is None else {"options": {}}
                self.results[i] = self.start(i, env, seed=seed and seed + i, **options)
            else:
                self.results[i] = *self.results[i][:4], {}
        return self.results

    def start(self, i, env, **arguments):
        observations, infos = copy.deepcopy(env.reset(**arguments))
        return observations, {}, {}, {}, infos

    def step(self, actions):
        """`actions` has a dict for each env."""
        for i, env in enumerate(self.envs):
            if not env.agents:
                self.results[i] = self.start(i, env)
                continue
            result = copy.deepcopy(env.step({agent: actions[i][agent] for agent in env.agents}))
            observations, rewards, terminations, truncations, infos = result
            if self.black_death:
                terminations, truncations = self.held_back(env, terminations, truncations)
            if not env.agents and self.mode == "SameStep":
                final, final_infos = observations, infos
                observations, *_, infos = self.start(i, env)
                for agent in self.agents if self.black_death else final:
                    infos[agent] = infos.get(agent, {}) | {
                        "final_obs": final.get(agent, zeros(env.observation_space(agent))),
                        "final_info": final_infos.get(agent, {}),
                    }
            self.results[i] = observations, rewards, terminations, truncations, infos
        return self.results

    def held_back(self, env, terminations, truncations):
        last = {agent: (terminations[agent], truncations[agent]) for agent in terminations}
        flags = {a: last[a] if any(last.get(a, ())) else (True, False) for a in self.agents}
        flags = {} if env.agents else flags
        return [{agent: both[which] for agent, both in flags.items()} for which in (0, 1)]

    def batch(self, cells):
        """Five batches, with a row for each (env, agent)."""
        space = self.first.observation_space(cells[0][1])
        parts = [[self.results[i][part].get(agent) for i, agent in cells] for part in range(5)]
        return (
            stacked(space, parts[0]),
            np.array([reward or 0 for reward in parts[1]], np.float64),
            np.array(parts[2], bool),
            np.array(parts[3], bool),
            merged([info or {} for info in parts[4]]),
        )

    def by_agent(self):
        batches = {a: self.batch([(i, a) for i in range(len(self.envs))]) for a in self.agents}
        return tuple({agent: batch[part] for agent, batch in batches.items()} for part in range(5))

    def by_row(self):
        return self.batch([(i, agent) for i in range(len(self.envs)) for agent in self.agents])

    def present(self):
        return {a: np.array([a in r[0] or a in r[1] for r in self.results]) for a in self.agents}

    def alive(self):
        return {a: np.array([a in env.agents for env in self.envs]) for a in self.agents}

    def split_rows(self, actions):
        count = len(self.envs) * len(self.agents)
        rows = iterate(batch_space(self.first.action_space(self.agents[0]), count), actions)
        return [
            {agent: next(rows) for agent in self.agents} for rows in [iter(rows)] * len(self.envs)
        ]


def real(name):
    if name == "knights_archers_zombies":
        import pettingzoo

        return pettingzoo.make("parallel", "butterfly/knights_archers_zombies", spawn_delay=2)
    import mpe2.simple_spread_v4
    import mpe2.simple_tag_v4

    return getattr(mpe2, f"{name}_v4").parallel_env(max_cycles=7)
