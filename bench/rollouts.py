"""`rollout` and `reset_ahead`, beside a loop of `step()` that stores the same arrays."""

import contextlib
import importlib.util
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from suites import Options, Results
from workloads import WORKLOADS

import shmvec

ENTRIES = 2048  # in a rollout
Policy = Callable[[np.ndarray], np.ndarray]


class Sleeping(gymnasium.Env):
    """It takes no CPU, so two CPUs stand for one for each worker."""

    observation_space = spaces.Box(0, 1, (16,))
    action_space = spaces.Discrete(2)

    def __init__(self, reset_seconds: float, lengths: tuple[int, int], slow: float = 0.002) -> None:
        self.reset_seconds, self.lengths = reset_seconds, lengths
        self.step_seconds = slow if shmvec.env_index() == 0 else 0.002
        self.observation = np.zeros(16, np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        time.sleep(self.reset_seconds)
        self.left = self.np_random.integers(*self.lengths, endpoint=True)
        if options:  # the first episode is under way, so that the envs do not all end together
            self.left = self.np_random.integers(1, self.left, endpoint=True)
        return self.observation, {}

    def step(self, action: Any) -> Any:
        time.sleep(self.step_seconds)
        self.left -= 1
        return self.observation, 0.0, bool(self.left == 0), False, {}


class Crafter(gymnasium.Env):
    """Crafter has the old Gym's interface."""

    observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = spaces.Discrete(17)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        import crafter

        if seed is not None:
            self.env = crafter.Env(seed=seed)
        return self.env.reset(), {}

    def step(self, action: Any) -> Any:
        observation, reward, done, _ = self.env.step(action)
        return observation, reward, done, False, {}


def breakout() -> gymnasium.Env:
    env = gymnasium.make("ale_py:ALE/Breakout-v5", frameskip=1)
    return shmvec.wrappers.FrameStackObservation(shmvec.wrappers.AtariPreprocessing(env), 4)


def sleeping_policy(seconds: float, envs: Any) -> Policy:
    """It stands for one on a GPU."""

    def policy(observations: np.ndarray) -> np.ndarray:
        time.sleep(seconds)
        return np.zeros(len(observations), int)

    return policy


def torch_policy(envs: Any) -> Policy:
    """On one CPU thread: the Nature CNN for images, and else two hidden layers of 256."""
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    shape, actions = envs.single_observation_space.shape, envs.single_action_space
    discrete = isinstance(actions, spaces.Discrete)
    if len(shape) == 3:
        filters = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
        layers = [each for spec in filters for each in (nn.LazyConv2d(*spec), nn.ReLU())]
        layers += [nn.Flatten(), nn.LazyLinear(512), nn.ReLU()]
    else:
        layers = [nn.LazyLinear(256), nn.Tanh(), nn.LazyLinear(256), nn.Tanh()]
    network = nn.Sequential(
        *layers, nn.LazyLinear(int(actions.n) if discrete else actions.shape[0])
    )

    @torch.no_grad()
    def policy(observations: np.ndarray) -> np.ndarray:
        inputs = torch.from_numpy(observations).float()
        if len(shape) == 3:
            inputs = (inputs.permute(0, 3, 1, 2) if shape[2] == 3 else inputs) / 255
        outputs = network(inputs)
        noisy = outputs + torch.randn_like(outputs)
        return (noisy.argmax(1) if discrete else noisy.clamp(-1, 1)).numpy()

    return policy


@dataclass
class Case:
    make: Callable[[], gymnasium.Env]
    envs: int
    workers: Any
    policy: Callable[[Any], Policy]
    rollouts: int  # in a subject's turn
    turns: int
    reset_ahead: bool = False
    envpool: str | None = None  # its task
    # Where the scheduler has put the workers changes a quick env's speed by a tenth. So those cases
    # run all ways on one vector env.
    shares_envs: bool = False


def _sleeping(reset: float, lengths: tuple[int, int], policy: float, *rest: Any) -> Case:
    envs, *counts = rest
    return Case(
        partial(Sleeping, reset, lengths), envs, 16, partial(sleeping_policy, policy), *counts
    )


_NO_POLICY = partial(sleeping_policy, 0)
_ENDLESS = 10**6, 10**6
CASES = {
    "sleeping, one slow env": Case(
        partial(Sleeping, 0, _ENDLESS, 0.01), 16, None, _NO_POLICY, 1, 4
    ),
    "sleeping, reset 300 ms": Case(
        partial(Sleeping, 0.3, (50, 150)), 16, None, _NO_POLICY, 3, 2, True
    ),
    "sleeping, reset 40 ms": _sleeping(0.04, (50, 150), 0.0005, 32, 1, 5),
    "sleeping, policy 2 ms": _sleeping(0, _ENDLESS, 0.002, 32, 1, 5),
    "crafter": Case(Crafter, 8, None, torch_policy, 2, 2, True),
}
for _name, _make, _turns, _task in [
    ("cartpole", WORKLOADS["cartpole"].make, 100, None),
    ("cheetah", WORKLOADS["cheetah"].make, 50, "HalfCheetah-v5"),
    ("breakout", breakout, 8, "Breakout-v5"),
]:
    CASES[f"{_name}, a process each"] = Case(
        _make, 16, None, torch_policy, 1, _turns, shares_envs=True
    )
    CASES[f"{_name}, auto"] = Case(_make, 16, "auto", torch_policy, 1, _turns, False, _task, True)


def loop_of_steps(envs: Any, policy: Policy) -> Callable[[], None]:
    """Its arrays are made once, as a trainer's are."""
    space, count, steps = envs.single_observation_space, envs.num_envs, ENTRIES // envs.num_envs
    observations = np.zeros((steps + 1, count, *space.shape), space.dtype)
    actions = np.zeros((steps, *envs.action_space.shape), envs.action_space.dtype)
    rewards, flags = np.zeros((steps, count)), np.zeros((2, steps, count), bool)
    observations[-1] = envs.observations

    def run() -> None:
        observations[0] = observations[-1]
        for t in range(steps):
            actions[t] = chosen = policy(observations[t])
            observations[t + 1], rewards[t], flags[0, t], flags[1, t], _ = envs.step(chosen)

    return run


def rolling(envs: Any, policy: Policy, total: int | None = None) -> Callable[[], None]:
    held = [None]  # a trainer holds one rollout while it makes the next
    steps = total or ENTRIES // envs.num_envs

    def run() -> None:
        held[0] = envs.rollout(lambda batch, _: policy(batch), steps, total_steps=total)

    return run


def asynchronous_envpool(case: Case, policy: Policy) -> Callable[[], None]:
    """Half of the envs in each batch. It stores batches as they come, not by env and time."""
    import envpool

    size, steps = case.envs // 2, ENTRIES // case.envs
    pool = envpool.make(case.envpool, env_type="gymnasium", num_envs=case.envs, batch_size=size)
    space = pool.observation_space
    observations = np.zeros((2 * steps, size, *space.shape), space.dtype)
    actions = np.zeros((2 * steps, size, *pool.action_space.shape), pool.action_space.dtype)
    rewards, flags = np.zeros((2 * steps, size)), np.zeros((2, 2 * steps, size), bool)
    pool.async_reset()

    def run() -> None:
        for t in range(2 * steps):
            observations[t], rewards[t], flags[0, t], flags[1, t], infos = pool.recv()
            actions[t] = policy(observations[t])
            pool.send(actions[t], infos["env_id"])

    return run


def _compare(case: Case) -> dict[str, float]:
    """Resets come in clumps, so the figure is that of all turns together, and no median."""
    ways = {"step()": (loop_of_steps, False), "rollout": (rolling, False)}
    ways |= {"total_steps": (partial(rolling, total=ENTRIES), False)}
    ways |= {"reset_ahead": (loop_of_steps, True)} if case.reset_ahead else {}
    subjects: dict[str, tuple[Callable[[], None], Callable[[], None]]] = {}
    with contextlib.ExitStack() as stack:
        for name, (way, ahead) in ways.items():
            if not (case.shares_envs and subjects):
                env_fns = [case.make] * case.envs
                envs = shmvec.ShmVectorEnv(env_fns, num_workers=case.workers, reset_ahead=ahead)
                stack.enter_context(envs).reset(seed=0, options={"under_way": True})
            policy = case.policy(envs)
            policy(envs.observations)
            # A setting waits for the steps and resets in the background, so they are timed too.
            subjects[name] = way(envs, policy), partial(envs.set_attr, "timed", True)
            subjects[name][1]()
        if case.envpool and importlib.util.find_spec("envpool"):
            subjects["EnvPool, asynchronous"] = asynchronous_envpool(case, policy), lambda: None
        seconds = dict.fromkeys(subjects, 0.0)
        for turn in range(case.turns):
            for name in [*subjects][:: 1 if turn % 2 else -1]:
                (run, finish), start = subjects[name], time.perf_counter()
                for _ in range(case.rollouts):
                    run()
                finish()
                seconds[name] += time.perf_counter() - start
                if case.shares_envs:  # this leaves no step carried, for the next way
                    envs.rollout(lambda batch, _, policy=policy: policy(batch), 1)
    steps = case.turns * case.rollouts * ENTRIES
    return {name: steps / each for name, each in seconds.items()}


def rollouts(options: Options) -> Results:
    """Env steps per second, over rollouts of 2,048 entries. The sleeping ones are simulations."""
    chosen = [key for key in CASES if not options.only or key.partition(",")[0] in options.only]
    return {key: _compare(CASES[key]) for key in chosen}
