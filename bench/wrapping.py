"""The comparisons of shmvec.wrappers: alone, in the stacks that trainers use, and in training."""

import dataclasses
import itertools
import timeit
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from subjects import SUBJECTS, ale_vector_env
from suites import ENVS, Options, Results
from workloads import WORKLOADS, WRAPPED, clip_observation, floats, image, nested

import shmvec
from shmvec.diagnostics.timing import Subject, repeating


def stacks(options: Options) -> Results:
    """Env steps per second. Only the first two have shmvec's wrappers."""
    results = {}
    for key in options.workloads(WRAPPED):
        workload = WRAPPED[key]
        plain = dataclasses.replace(workload, make=workload.plain)
        makers = {
            "auto": partial(SUBJECTS["auto"], workload),
            "ceiling": partial(SUBJECTS["ceiling"], workload),
            "auto, plain": partial(SUBJECTS["auto"], plain),
            "async": partial(SUBJECTS["async"], plain),
            "sync": partial(SUBJECTS["sync"], plain),
        }
        if workload.bare:
            makers["auto, bare"] = partial(SUBJECTS["auto"], WORKLOADS[workload.bare])
        if workload.envpool:
            makers |= {"envpool": partial(SUBJECTS["envpool"], workload), "ale": ale_vector_env}
        with ExitStack() as stack:
            subjects = {name: stack.enter_context(make(ENVS)) for name, make in makers.items()}
            results[key] = options.measure(subjects)
    return results


class Constant(gymnasium.Env):
    action_space = floats(6)

    def __init__(self, space: gymnasium.Space) -> None:
        self.observation_space = space
        self._results = itertools.cycle(
            [(space.sample(), i / 3, False, False, {}) for i in range(7)]
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return next(self._results)[0], {}

    def step(self, action: Any) -> Any:
        return next(self._results)


DOUBLES = gymnasium.spaces.Box(-np.inf, np.inf, (17,), np.float64)
CASES = {
    "NormalizeObservation": (DOUBLES, ()),
    "NormalizeReward": (DOUBLES, ()),
    "FlattenObservation": (DOUBLES, ()),
    "FlattenObservation, nested": (nested(), ()),
    "ClipAction": (DOUBLES, ()),
    "ClipReward": (DOUBLES, (-10, 10)),
    "ClipObservation": (DOUBLES, ()),
    "FrameStackObservation": (DOUBLES, (4,)),
    "FrameStackObservation, 84x84": (image(84, 84), (4,)),
    "GrayscaleObservation": (image(210, 160, 3), ()),
    "ResizeObservation": (image(210, 160), ((84, 84),)),
}


def wrappers(options: Options) -> Results:
    """Nanoseconds that a wrapper adds to a step."""
    results = {}
    for case, (space, arguments) in CASES.items():
        name = case.partition(",")[0]
        envs = {"bare": Constant(space)}
        for label, module in {"Gymnasium": gymnasium.wrappers, "shmvec": shmvec.wrappers}.items():
            wrap = partial(clip_observation, module)
            wrap = wrap if name == "ClipObservation" else getattr(module, name)
            envs[label] = wrap(Constant(space), *arguments)
        results[case] = own_times(options, envs, floats(6).sample())
    for name in ("RecordEpisodeStatistics", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker"):
        wrapped = getattr(gymnasium.wrappers, name)(Constant(floats()), *[10**9] * ("Time" in name))
        envs = {"bare": Constant(floats()), "Gymnasium": wrapped}
        results[name] = own_times(options, envs, floats(6).sample())
    return results | frame_stacks(options)


def frame_stacks(options: Options) -> Results:
    from stable_baselines3.common import vec_env

    from shmvec.integrations.sb3 import VecFrameStack

    class ConstantBatch(vec_env.DummyVecEnv):
        def step_wait(self) -> Any:
            return self.buf_obs[None], self.buf_rews, self.buf_dones, self.buf_infos

    results = {}
    for label, space in {"84x84x1": image(84, 84, 1), "16 floats": floats()}.items():
        make = partial(ConstantBatch, [partial(Constant, space)] * ENVS)
        envs = {"bare": make(), "SB3": vec_env.VecFrameStack(make(), 4)}
        envs["shmvec"] = VecFrameStack(make(), 4)
        results[f"VecFrameStack, 16 of {label}"] = own_times(options, envs, None)
    return results


def own_times(options: Options, envs: dict[str, Any], action: Any) -> dict[str, float]:
    def stepping(env: Any) -> Subject:
        env.reset()
        timer = timeit.Timer("step(action)", globals={"step": env.step, "action": action})
        return repeating(partial(timer.timeit, 50), 50)

    rates = options.measure({label: stepping(env) for label, env in envs.items()})
    bare = 1e9 / rates.pop("bare")
    return {label: 1e9 / rate - bare for label, rate in rates.items()}
