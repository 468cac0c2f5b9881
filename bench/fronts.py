"""The comparisons of the pool, the managers and the Stable-Baselines3 front."""

import runpy
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv
from subjects import batches, sb3_stepping
from suites import ENVS, Options, Results
from workloads import WORKLOADS, LongTailed, Uneven

from shmvec import AsyncPool, EnvManager, evaluate
from shmvec.diagnostics.timing import Subject, repeating, stepping

EXAMPLE = Path(__file__).parents[1] / "examples" / "custom_manager.py"


def managers(options: Options) -> Results:
    """Env steps per second."""
    results = {}
    for name, make in {"uneven": Uneven, "floats": WORKLOADS["floats"].make}.items():
        env_fns = [make] * ENVS
        with ExitStack() as stack:

            def opened(thing: Any) -> Any:
                return stack.enter_context(closing(thing))

            subjects = {
                "async": stepping(opened(AsyncVectorEnv(env_fns))),
                "pool of 4": pooling(opened(AsyncPool(env_fns, 4))),
                "manager": managing(opened(EnvManager(env_fns))),
            }
            if name == "uneven":
                subjects["manager, wait_num=4"] = managing(opened(EnvManager(env_fns, wait_num=4)))
            else:
                subjects["pool of 4, auto"] = pooling(
                    opened(AsyncPool(env_fns, 4, num_workers="auto"))
                )
                subjects["manager, auto"] = managing(
                    opened(EnvManager(env_fns, num_workers="auto"))
                )
                custom = opened(runpy.run_path(str(EXAMPLE))["Manager"](make, ENVS))
                subjects["example"] = repeating(partial(custom.step, np.zeros(ENVS, int)), ENVS)
            results[name] = options.measure(subjects)
    return results


def pooling(pool: AsyncPool) -> Subject:
    pool.async_reset(seed=0)
    draw = batches(pool.single_action_space, pool.batch_size)
    return warm(repeating(lambda: pool.send(draw(), pool.recv()[4]["env_id"]), pool.batch_size))


def managing(manager: EnvManager) -> Subject:
    manager.seed(0)
    manager.launch()

    def run(seconds: float) -> float:
        start, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            steps += len(manager.step(dict.fromkeys(manager.ready_obs, 0)))
        return steps / elapsed

    return warm(run)


def warm(subject: Subject) -> Subject:
    """Results pile up while other subjects have their turn. They must not count as speed."""

    def run(seconds: float) -> float:
        subject(seconds / 2)
        return subject(seconds)

    return run


def _sb3_classes() -> dict[str, Any]:
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    from shmvec.integrations.sb3 import ShmVecEnv

    return {
        "ShmVecEnv, auto": partial(ShmVecEnv, num_workers="auto"),
        "ShmVecEnv, caller_steps": partial(ShmVecEnv, num_workers="auto", caller_steps=True),
        "SubprocVecEnv": partial(SubprocVecEnv, start_method="fork"),
        "DummyVecEnv": DummyVecEnv,
    }


def sb3(options: Options) -> Results:
    """Env steps per second, through make_vec_env."""
    from stable_baselines3.common.env_util import make_vec_env

    with ExitStack() as stack:
        subjects = {
            name: sb3_stepping(
                stack.enter_context(closing(make_vec_env("CartPole-v1", ENVS, vec_env_cls=cls)))
            )
            for name, cls in _sb3_classes().items()
        }
        return {"cartpole": options.measure(subjects)}


def tianshou(options: Options) -> Results:
    """Env steps per second, with the resets that a collector makes."""
    from tianshou.env import DummyVectorEnv, ShmemVectorEnv, SubprocVectorEnv

    from shmvec.integrations.tianshou import ShmvecVectorEnv

    def collecting(envs: Any) -> Subject:
        def step() -> None:
            _, _, terminated, truncated, _ = envs.step(draw(), ids)
            if (ended := terminated | truncated).any():
                envs.reset(ids[ended])

        envs.seed(0)
        draw, ids = batches(envs.action_space[0], ENVS), np.arange(ENVS)
        return repeating(step, ENVS)

    classes = {
        "ShmvecVectorEnv, auto": partial(ShmvecVectorEnv, num_workers="auto"),
        "ShmvecVectorEnv": ShmvecVectorEnv,
        **{cls.__name__: cls for cls in (ShmemVectorEnv, SubprocVectorEnv, DummyVectorEnv)},
    }
    results = {}
    for workload in ("cartpole", "cheetah"):
        env_fns = [WORKLOADS[workload].make] * ENVS
        with ExitStack() as stack:
            opened = {
                name: stack.enter_context(closing(cls(env_fns))) for name, cls in classes.items()
            }
            results[workload] = options.measure(
                {name: collecting(each) for name, each in opened.items()}
            )
    return results


def evaluation(options: Options) -> Results:
    """Milliseconds for 128 episodes of unequal length, start-up included: the median of five."""
    from stable_baselines3.common.evaluation import evaluate_policy

    class Model:
        def predict(self, observations: Any, **_: Any) -> Any:
            return np.zeros(len(observations), int), None

    def theirs(cls: Any, make: Any) -> float:
        with closing(cls([partial(make, env, ENVS) for env in range(ENVS)])) as envs:
            return sum(
                evaluate_policy(Model(), envs, 128, return_episode_rewards=True, warn=False)[1]
            )

    def ours(make: Any, **more: Any) -> float:
        result = evaluate(make, lambda each: Model().predict(each)[0], range(128), **more)
        return result.lengths.sum()

    classes = _sb3_classes()
    subjects = {
        "evaluate": ours,
        "evaluate, auto": partial(ours, num_workers="auto"),
        "evaluate, auto, unchecked": partial(ours, num_workers="auto", check_seeds=False),
    } | {
        name: partial(theirs, classes[name])
        for name in ("ShmVecEnv, auto", "SubprocVecEnv", "DummyVecEnv")
    }
    results = {}
    for micros in (20, 200):
        times: dict[str, list[float]] = {}
        for name, run in [*subjects.items()] * 5:
            start = time.perf_counter()
            steps = run(partial(LongTailed, micros / 1e6))
            times.setdefault(name, []).append(1e3 * (time.perf_counter() - start))
            assert steps == sum(LongTailed.LENGTHS), "they must count the same work"
        results[f"{micros} us a step"] = {name: float(np.median(t)) for name, t in times.items()}
    return results
